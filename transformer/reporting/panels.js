// The panels around the graph, the search, and the choice of a value.
const readers = values.map(() => []);
nodes.forEach((node, index) => new Set(node.inputs).forEach((input) => readers[input].push(index)));
const drift = new Map((validation?.profile ?? []).map((entry) => [entry.value, entry.error]));
const meshAxes = Object.entries(partition?.mesh ?? {});
const MOST_LISTED = 40;
const errorText = (error) => (error === null ? "not finite" : error && error.toExponential(1));

function coordinates(device) {
  const words = [];
  for (const [axis, count] of [...meshAxes].reverse()) {
    words.unshift(`${axis}=${device % count}`);
    device = Math.floor(device / count);
  }
  return words.join(" ");
}

// Each device's share, as a part of a rectangle whose sides are two of the dimensions.
function drawMesh({ sizes, ranges, to_scale: toScale }, stages) {
  const isSplit = (axis) => ranges.some((held) => held[axis].join() !== `0,${sizes[axis]}`);
  const all = sizes.map((_, axis) => axis);
  const order = [...all.filter(isSplit), ...all.filter((axis) => !isSplit(axis)).reverse()];
  const [across, down] = order.slice(0, 2).sort((a, b) => b - a);
  const cells = ranges.map((held, device) => {
    const stage = /\bpp=(\d+)/.exec(coordinates(device))?.[1];
    if (stage && stages.length && !stages.includes(Number(stage))) return null;
    const rects = (held[down] ?? [[0, 1]]).flatMap(([top, bottom]) =>
      (held[across] ?? [[0, 1]]).map(([left, right]) =>
        svg("rect", { x: left, y: top, width: right - left, height: bottom - top })));
    const viewBox = `0 0 ${sizes[across] || 1} ${sizes[down] || 1}`;
    const text = held.map((runs, axis) => {
      if (!isSplit(axis)) return ":";
      return runs.length > 3 ? `${runs.length} ranges` : runs.map((run) => run.join(":")).join("+") || "none";
    });
    const label = `${coordinates(device)}${toScale ? ` [${text.join(", ")}]` : ""}`;
    return html("div", {}, svg("svg", { viewBox, preserveAspectRatio: "none" }, rects), label);
  });
  const columns = Math.min(meshAxes.findLast(([axis]) => axis !== "pp")?.[1] ?? 1, 4);
  const sides = [[down, "down"], [across, "across"]].filter(([axis]) => axis !== undefined);
  const caption = sides.map(([axis, way]) => `dimension ${axis} ${way}`).join(", ");
  return [
    html("div", { class: "mesh", style: `grid-template-columns: repeat(${columns}, 1fr)` }, cells),
    note(toScale ? `At [${sizes.join(", ")}]: ${caption}.` : `Not to scale: ${caption}.`),
  ];
}

// The stages that make or read a value; none, if that is not known of them all.
function stagesOf(index) {
  const stages = [values[index].node ?? [], readers[index]].flat().map((at) => nodes[at].stage);
  return stages.includes(undefined) ? [] : stages;
}

function explain(index) {
  const steps = [];
  for (let at = index; at !== undefined && steps.length < 8; at = values[at].cause) {
    const { why = "", cause } = values[at];
    const tied = cause !== undefined && !why.endsWith(".");
    steps.push(html("li", {}, why, tied ? [" ", link(cause)] : null));
    if (!tied) break;
  }
  return html("ol", {}, steps);
}

function listValues(indices) {
  const rows = indices.slice(0, MOST_LISTED).map((at) => [link(at), values[at].spec || values[at].type]);
  return [table(rows), indices.length > rows.length ? note(`${indices.length - rows.length} more`) : null];
}

function layerPicker([repeat, layer, column]) {
  const pick = (event) => {
    const wanted = [repeat, Number(event.target.value) - 1, column].join();
    const node = nodes.find((other) => other.slot?.join() === wanted);
    if (node) choose(node.outputs[0], true);
  };
  const input = html("input", { type: "number", min: 1, max: data.repeats[repeat], value: layer + 1, change: pick });
  return html("p", {}, html("label", {}, "Layer ", input, ` of ${data.repeats[repeat]}`));
}

function showDetails(index) {
  const value = values[index];
  const node = nodes[value.node];
  const facts = [value.alias, value.type, value.bytes && size(value.bytes)].filter(Boolean);
  if (drift.has(value.name)) facts.push(`error ${errorText(drift.get(value.name))}`);
  const parts = [section("Value", html("h3", {}, value.name), note(facts.join(" · ")))];
  if (partition) {
    const picture = data.pictures[value.picture];
    parts.push(section("On the mesh", html("p", {}, value.spec || "whole"), picture ? drawMesh(picture, stagesOf(index)) : null));
    parts.push(section("Why", explain(index)));
  }
  if (node) {
    const about = html("p", {}, [`${node.op} ${node.name}`, node.module].filter(Boolean).join("\n"));
    parts.push(section("Made by", about, node.slot ? layerPicker(node.slot) : null, listValues(node.inputs)));
  }
  const results = readers[index].flatMap((reader) => nodes[reader].outputs);
  if (results.length) parts.push(section("Read to make", listValues(results)));
  byId("details").replaceChildren(...parts);
}

function choose(index, scroll) {
  view.chosen = values[index].node ?? readers[index][0] ?? null;
  const slot = nodes[view.chosen]?.slot;
  if (slot) shownLayer[slot[0]] = slot[1];
  byId("results").hidden = true;
  if (scroll) reveal(view.chosen);
  drawGraph();
  showDetails(index);
}

const haystack = values.map((value) => {
  const node = nodes[value.node];
  return [value.name, value.alias, node?.name, node?.op, node?.module].join("\n").toLowerCase();
});

function search() {
  const query = byId("search").value.trim();
  const words = query.toLowerCase().split(/\s+/);
  const found = [...haystack.keys()].filter((at) => words.every((word) => haystack[at].includes(word)));
  const ordered = [...new Set(byName.has(query) ? [byName.get(query), ...found] : found)];
  byId("results").hidden = !query;
  byId("results").replaceChildren(html("div", {}, ordered.length ? listValues(ordered) : "Nothing matches."));
  return ordered;
}

function showMemory() {
  const weights = values.reduce((sum, value) => sum + (value.bytes ?? 0), 0);
  const held = partition?.devices.map((device) => device.weight_bytes) ?? [weights];
  const most = Math.max(...held, 1);
  const bar = (bytes) => html("div", { class: "bar", style: `width: ${(100 * bytes) / most}%` });
  byId("memory").append(table(held.map((bytes, device) => [`device ${device}`, bar(bytes), size(bytes)])));
}

function showCollectives() {
  const steps = partition?.collectives ?? [];
  const rows = steps.map((step) => [
    [`${step.kind} over ${step.axes.join("+")}${step.in_loop ? ", in a loop" : ""}`, html("br"), linkByName(step.value)],
    size(step.bytes),
  ]);
  const sizes = Object.entries(partition?.dims ?? {}).map((pair) => pair.join("=")).join(", ");
  const total = size(steps.reduce((sum, step) => sum + step.bytes, 0));
  const summary = `${steps.length} in each call, ${total}${sizes && ` at ${sizes}`}.`;
  byId("collectives").append(note(steps.length ? summary : "None."), table(rows));
}

function showErrors() {
  if (!validation) return byId("errors").append(note("Add --against MODEL to measure it."));
  const [profile, width, height, left] = [validation.profile, 296, 110, 32];
  const x = (at) => left + ((width - left - 4) * at) / Math.max(profile.length - 1, 1);
  const y = (error) => 6 + ((height - 12) * -Math.log10(Math.min(Math.max(error ?? 1, 1e-9), 1))) / 9;
  const marked = profile.findIndex((entry) => entry.value === validation.first_divergence?.reference_value);
  const pick = (event) => {
    const at = Math.round(((event.offsetX - left) / (width - left - 4)) * (profile.length - 1));
    if (byName.has(profile[at]?.value)) choose(byName.get(profile[at].value), true);
  };
  const grid = [1, 1e-3, 1e-6, 0].flatMap((error) => [
    svg("line", { x1: left, x2: width, y1: y(error), y2: y(error) }),
    svg("text", { x: 0, y: y(error) + 3 }, error % 1 ? error.toExponential() : String(error)),
  ]);
  const points = profile.map((entry, at) => `${x(at).toFixed(1)},${y(entry.error).toFixed(1)}`).join(" ");
  const mark = marked < 0 ? null : svg("circle", { cx: x(marked), cy: y(profile[marked].error), r: 4 });
  const chart = svg("svg", { class: "chart", width, height, click: pick }, grid, svg("polyline", { points }), mark);
  const verdict = html("p", { class: validation.passed ? "soft" : "bad" }, `Validation ${validation.text}`);
  return byId("errors").append(profile.length ? chart : "", verdict);
}

function start() {
  const mesh = meshAxes.map((pair) => pair.join("=")).join(", ");
  const folds = data.repeats.length ? `repeated layers: ${data.repeats.slice(0, 6).map((n) => `× ${n}`).join(", ")}` : "";
  byId("facts").append([`${nodes.length} nodes`, mesh && `mesh ${mesh}`, folds].filter(Boolean).join(" · "));
  const used = new Set(nodes.filter((node) => !node.hidden).map((node) => node.kind));
  for (const kind of used) {
    byId("legend").append(html("span", {}, html("i", { style: `background: ${colours.get(kind)}` }), kind));
  }
  showMemory();
  showErrors();
  showCollectives();
  layOut();
  byId("viewport").addEventListener("scroll", drawGraph);
  addEventListener("resize", drawGraph);
  byId("fold").addEventListener("change", () => {
    layOut();
    reveal(view.chosen);
    drawGraph();
  });
  byId("search").addEventListener("input", search);
  byId("search").addEventListener("keydown", (event) => {
    const [best] = event.key === "Enter" ? search() : [];
    if (best !== undefined) choose(best, true);
  });
  // The page opens on what failed, or else on the first split value of a repeated layer.
  const telling = nodes.find((node) => node.slot && !node.hidden && node.kind.startsWith("split"));
  const first = (telling ?? nodes.find((node) => !node.hidden))?.outputs[0] ?? 0;
  choose(byName.get(validation?.first_divergence?.value) ?? first, true);
}

start();

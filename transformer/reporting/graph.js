// Lays the graph out in rows, and draws only the rows that are in view.
const BOX = { width: 156, height: 34, across: 172, down: 50, margin: 110 };
const PALETTE = ["#b9d3ff", "#ffd9a0", "#bfe8c4", "#e2c9f5", "#aee5ea", "#f2eba6", "#d9c7b8"];
const colours = new Map([["whole", "#eceef2"], ["collective", "#ffb8b8"], ["then a collective", "#ffb8b8"]]);
for (const node of nodes) {
  if (!node.hidden && !colours.has(node.kind)) {
    colours.set(node.kind, PALETTE[(colours.size - 3) % PALETTE.length]);
  }
}

const view = { boxes: [], boxOf: [], edges: [], frames: [], rows: [], middle: 0, chosen: null };
const shownLayer = data.repeats.map(() => 0);

// One box for each node; when folded, one for each place in a repeated layer.
function makeBoxes(folded) {
  const shared = new Map();
  view.boxes = [];
  view.boxOf = nodes.map((node, index) => {
    if (node.hidden) return null;
    const [repeat, layer, column] = (folded && node.slot) || [null, 0, index];
    const key = `${repeat} ${column}`;
    if (!shared.has(key)) {
      const box = { order: view.boxes.length, repeat, members: [], above: new Set(), below: new Set() };
      shared.set(key, box);
      view.boxes.push(box);
    }
    shared.get(key).members[layer] = index;
    return shared.get(key);
  });
}

function connect() {
  view.edges = [];
  nodes.forEach((node, index) => {
    const to = view.boxOf[index];
    for (const input of to ? node.inputs : []) {
      const maker = values[input].node;
      const from = view.boxOf[maker];
      if (!from || from.order >= to.order || to.above.has(from)) continue;
      const together = to.repeat !== null && from.repeat === to.repeat;
      if (together && nodes[maker].slot[1] !== node.slot[1]) continue; // from layer to layer
      to.above.add(from);
      from.below.add(to);
      view.edges.push([from, to]);
    }
  });
}

function place() {
  const extreme = (boxes, pick, start) => [...boxes].reduce((row, box) => pick(row, box.row), start);
  // A frame starts below all that comes before it, and ends above all that comes after.
  const lastOf = new Map(view.boxes.map((box) => [box.repeat, box]));
  const tops = new Map();
  let [floor, lowest] = [0, -1];
  for (const box of view.boxes) {
    if (box.repeat !== null && !tops.has(box.repeat)) tops.set(box.repeat, lowest + 1);
    box.row = extreme(box.above, Math.max, (tops.get(box.repeat) ?? floor) - 1) + 1;
    lowest = Math.max(lowest, box.row);
    if (box.repeat !== null && lastOf.get(box.repeat) === box) floor = lowest + 1;
  }
  // What only starts a chain, such as a weight's transpose, sits next to its reader.
  for (const box of [...view.boxes].reverse()) {
    if (box.below.size && !box.above.size) box.row = extreme(box.below, Math.min, Infinity) - 1;
  }
  const rows = [];
  for (const box of view.boxes) (rows[box.row] ??= []).push(box);
  const widest = rows.reduce((most, row) => Math.max(most, row.length), 1);
  const width = widest * BOX.across + 2 * BOX.margin;
  Object.assign(view, { rows, middle: width / 2 });
  rows.forEach((row) => {
    for (const box of row) {
      const parents = [...box.above];
      box.pull = parents.length ? parents.reduce((sum, p) => sum + p.x, 0) / parents.length : width;
    }
    row.sort((a, b) => a.pull - b.pull).forEach((box, at) => {
      box.x = width / 2 + (at - (row.length - 1) / 2) * BOX.across;
      box.y = 44 + box.row * BOX.down;
    });
  });
  byId("graph").setAttribute("width", width);
  byId("graph").setAttribute("height", rows.length * BOX.down + 60);
}

function frame() {
  view.frames = [];
  for (const { repeat, x, y } of view.boxes) {
    if (repeat === null) continue;
    const edges = (view.frames[repeat] ??= { left: x, right: x, top: y, bottom: y });
    edges.left = Math.min(edges.left, x);
    edges.right = Math.max(edges.right, x);
    edges.top = Math.min(edges.top, y);
    edges.bottom = Math.max(edges.bottom, y);
  }
}

function layOut() {
  makeBoxes(byId("fold").checked);
  connect();
  place();
  frame();
}

// An edge that skips rows runs down a lane beside the boxes between, on its source's side.
function lane(from, to) {
  const span = to.row - from.row;
  const between = view.rows.slice(from.row + 1, from.row + Math.min(span, 200));
  const widest = between.reduce((most, row) => Math.max(most, row.length), 1);
  const clear = (widest * BOX.across) / 2 + 4 + 5 * (span % 7);
  return view.middle + (from.x > view.middle ? clear : -clear);
}

function drawEdge([from, to]) {
  const [top, bottom] = [from.y + BOX.height / 2, to.y - BOX.height / 2];
  const gap = BOX.down - BOX.height;
  const curve = (x0, y, x1) => `C${x0} ${y + gap * 0.7} ${x1} ${y + gap * 0.3} ${x1} ${y + gap}`;
  const x = to.row - from.row > 1 ? lane(from, to) : null;
  const route = x === null ? curve(from.x, top, to.x) : `${curve(from.x, top, x)}V${bottom - gap}${curve(x, bottom - gap, to.x)}`;
  const chosen = [from, to].includes(view.boxOf[view.chosen]);
  return svg("path", { class: chosen ? "edge chosen" : "edge", d: `M${from.x} ${top}${route}` });
}

function drawBox(box) {
  const index = box.members[box.repeat === null ? 0 : shownLayer[box.repeat]] ?? box.members.find((at) => at >= 0);
  const node = nodes[index];
  const result = values[node.outputs[0]];
  const diverges = result.name === validation?.first_divergence?.value;
  const corner = { x: -BOX.width / 2, y: -BOX.height / 2 };
  return svg(
    "g",
    {
      class: `node${index === view.chosen ? " chosen" : ""}${diverges ? " diverges" : ""}`,
      transform: `translate(${box.x} ${box.y})`,
      click: () => choose(node.outputs[0], false),
    },
    svg("title", {}, `${result.name}\n${result.type}`),
    svg("rect", { ...corner, width: BOX.width, height: BOX.height, rx: 6, fill: colours.get(node.kind) }),
    svg("text", { y: -2 }, node.op.length > 20 ? `${node.op.slice(0, 19)}…` : node.op),
    svg("text", { y: 11 }, shortened(result.spec || (partition ? node.kind : result.type.replace(/^\w+/, "")), 26)),
  );
}

function drawFrame({ left, right, top, bottom }, repeat, firstVisible) {
  const [x, y] = [left - BOX.across / 2 - 4, top - BOX.down / 2];
  const [width, height] = [right - left + BOX.across + 8, bottom - top + BOX.down];
  const caption = { class: "caption", x: x + width + 6, y: Math.max(y, firstVisible) + 18 };
  return svg(
    "g",
    {},
    svg("rect", { class: "frame", x, y, width, height, rx: 10 }),
    svg("text", caption, `× ${data.repeats[repeat]}`),
    svg("text", { ...caption, y: caption.y + 16 }, `layer ${shownLayer[repeat] + 1}`),
  );
}

function drawGraph() {
  const { scrollTop, scrollLeft, clientHeight, clientWidth } = byId("viewport");
  const crosses = (top, bottom) => bottom > scrollTop - 100 && top < scrollTop + clientHeight + 100;
  const near = (box) => crosses(box.y, box.y) && Math.abs(box.x - scrollLeft) < 2 * clientWidth;
  const parts = [];
  view.frames.forEach((edges, repeat) => {
    if (crosses(edges.top, edges.bottom)) parts.push(drawFrame(edges, repeat, scrollTop));
  });
  const edges = view.edges.filter(([a, b]) => near(a) || near(b) || (crosses(a.y, b.y) && b.row - a.row < 200));
  byId("graph").replaceChildren(
    ...parts,
    ...edges.slice(0, 2000).map(drawEdge),
    ...view.boxes.filter(near).map(drawBox),
  );
}

function reveal(index) {
  const [box, port] = [view.boxOf[index], byId("viewport")];
  if (!box) return;
  const middle = byId("graph").getAttribute("width") / 2;
  const x = Math.abs(box.x - middle) < (port.clientWidth - BOX.across) / 2 ? middle : box.x;
  port.scrollTo(x - port.clientWidth / 2, box.y - port.clientHeight / 5);
}

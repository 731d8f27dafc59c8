// The page's data, and the few ways in which elements are made. Strings only ever become text.
const data = JSON.parse(document.getElementById("data").textContent);
const { nodes, values, partition, validation } = data;
const byName = new Map(values.map((value, index) => [value.name, index]));
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [key, setting] of Object.entries(attributes)) {
    if (typeof setting === "function") element.addEventListener(key, setting);
    else element.setAttribute(key, setting);
  }
  for (const child of children.flat()) if (child !== null) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
const note = (text) => html("p", { class: "soft" }, text);
const section = (title, ...children) => html("section", {}, html("h2", {}, title), ...children);
const table = (rows) =>
  html("table", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))));
const link = (index) => html("button", { click: () => choose(index, true) }, values[index].alias ?? values[index].name);
const linkByName = (name) => (byName.has(name) ? link(byName.get(name)) : name);
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Builds the page from text. Nothing here, or in any view, parses markup.

/** An element, named as in `p.note`. Strings among `children` become text. */
export function h(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const { style, tip, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  node.classList.add(...classes);
  Object.assign(node.style, style);
  if (tip) {
    node.onmousemove = (event) => showTip(event, tip());
    node.onmouseleave = hideTip;
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

/** A value as people read it. */
export function text(value) {
  if (value == null) return "–";
  if (typeof value !== "number" || Number.isInteger(value)) return `${value}`;
  if (Math.abs(value) < 1e-4) return value.toExponential(2);
  return `${Number(value.toPrecision(4))}`;
}

export const count = (number, one, many = `${one}s`) =>
  `${number.toLocaleString("en")} ${number === 1 ? one : many}`;

const cell = (value) => (value instanceof Node ? value : text(value));

/** Names and values, without those that are absent. */
export function facts(values) {
  const present = Object.entries(values).filter(([, value]) => value != null);
  return h(
    "dl",
    {},
    present.map(([name, value]) => [
      h("dt", {}, name),
      h("dd", {}, cell(value)),
    ]),
  );
}

/** A table whose columns are the first row's keys. */
export function table(rows) {
  if (!rows.length) return h("p.quiet", {}, "None.");
  const line = (tag, values) =>
    h(
      "tr",
      {},
      values.map((value) => h(tag, {}, cell(value))),
    );
  const body = rows.map((row) => line("td", Object.values(row)));
  return h(
    "div.scroll",
    {},
    h("table", {}, line("th", Object.keys(rows[0])), body),
  );
}

/** A labelled menu of names. `none` is the label of an empty first choice. */
export function menu(label, names, chosen, choose, none) {
  const options = names.map((value) =>
    h("option", { value, selected: value === chosen }, value),
  );
  const empty = none && h("option", { value: "" }, none);
  const onchange = (event) => choose(event.target.value);
  const select = h("select", { onchange, ariaLabel: label }, empty, options);
  return h("label", {}, label, select);
}

const TONES = {
  PASS: "good",
  completed: "good",
  running: "live",
  ERROR: "warn",
};

export const badge = (state, label = state) =>
  h(`span.badge.${TONES[state] ?? "bad"}`, {}, label);

export const swatch = (colour, ...label) =>
  h("span.key", {}, h("i", { style: { background: colour } }), label);

const PALETTE = [
  "#3b74e8",
  "#ec7f2b",
  "#1fa187",
  "#a25ddc",
  "#d9528b",
  "#2aa9cf",
  "#b3981f",
  "#8a6a52",
  "#7cb342",
  "#5145b5",
  "#c2452d",
  "#54738c",
];

export const colourAt = (index) =>
  PALETTE[index] ?? `hsl(${index * 137.5} 55% 55%)`;

export function showTip({ clientX, clientY }, values) {
  const tip = fill(document.querySelector("#tip"), facts(values));
  tip.hidden = false;
  const place = (at, size, room) =>
    `${Math.max(0, at + size + 24 > room ? at - size - 14 : at + 14)}px`;
  tip.style.left = place(clientX, tip.offsetWidth, innerWidth);
  tip.style.top = place(clientY, tip.offsetHeight, innerHeight);
}

export function hideTip() {
  document.querySelector("#tip").hidden = true;
}

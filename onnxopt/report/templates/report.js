"use strict";
// Names come from the model's file, so they only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const CARDS_AT_ONCE = 6, ROWS_AT_ONCE = 20, MORE_AT_ONCE = 100;
const BOX = { height: 20, row: 32, gap: 10, letter: 6.7, margin: 14 };

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const number = (count) => String(count).replace(/\B(?=(\d{3})+$)/g, ",");

// Each node goes one row below the lowest node that it reads, and a source just above its first reader.
function layOut(nodes) {
  const boxes = nodes.map(([op, name, reads]) => {
    const label = op.split(".").pop().slice(0, 32);
    return { op, name, reads, label, width: label.length * BOX.letter + BOX.margin, depth: 0 };
  });
  for (const box of boxes) box.depth = Math.max(0, ...box.reads.map((index) => boxes[index].depth + 1));
  boxes.forEach((box, index) => {
    const readers = boxes.filter((other) => other.reads.includes(index));
    if (!box.reads.length && readers.length) box.depth = Math.min(...readers.map((each) => each.depth)) - 1;
  });
  const rows = [];
  for (const box of boxes) (rows[box.depth] ??= []).push(box);
  const span = (row) => row.reduce((sum, box) => sum + box.width + BOX.gap, BOX.gap);
  const width = Math.max(...Object.values(rows).map(span));
  rows.forEach((row, depth) => {
    let left = (width - span(row)) / 2 + BOX.gap;
    for (const box of row) {
      Object.assign(box, { x: left + box.width / 2, y: depth * BOX.row + 1 });
      left += box.width + BOX.gap;
    }
  });
  return { boxes, width, height: (rows.length - 1) * BOX.row + BOX.height + 2 };
}

// An edge that skips a row bows out, so that it does not hide behind the boxes there.
function edge(from, to) {
  const top = from.y + BOX.height, half = BOX.height / 2;
  const d = to.depth - from.depth > 1
    ? `M${from.x - from.width / 2} ${top - half}C-6 ${top} -6 ${to.y} ${to.x - to.width / 2} ${to.y + half}`
    : `M${from.x} ${top}L${to.x} ${to.y}`;
  return svg("path", { d });
}

function picture(nodes, side) {
  if (!nodes.length) return [html("span", {}, "no node")];
  const { boxes, width, height } = layOut(nodes.filter(([, , reads]) => reads));
  const shapes = boxes.map((box) =>
    svg("g", {}, svg("title", {}, `${box.op}: ${box.name}`),
      svg("rect", { x: box.x - box.width / 2, y: box.y, width: box.width, height: BOX.height, rx: 4 }),
      svg("text", { x: box.x, y: box.y + 14 }, box.label)));
  const edges = boxes.flatMap((box) => box.reads.map((index) => edge(boxes[index], box)));
  const rest = nodes.length - boxes.length;
  return [svg("svg", { width, height, class: side }, ...edges, ...shapes), rest ? `and ${number(rest)} more` : ""];
}

function card([place, note, removed, added]) {
  const caption = html("figcaption", {}, place, ...(note ? [html("br", {}), note] : []));
  const pictures = [...picture(removed, "removed"), "→", ...picture(added, "added")];
  return html("figure", {}, caption, html("div", { class: "pictures" }, ...pictures));
}

// Draws the first items into the holder, and returns the button that draws more.
function paged(holder, items, draw, atOnce) {
  const button = html("button", {});
  let shown = 0;
  button.onclick = () => {
    const next = items.slice(shown, (shown += shown ? MORE_AT_ONCE : atOnce));
    holder.append(...next.map(draw));
    button.textContent = `Show more (${number(items.length - shown)} left)`;
    button.hidden = shown >= items.length;
  };
  button.onclick();
  return button;
}

function group({ rule, equation, nodes, rewrites }, found, isOpen) {
  const count = found.length < rewrites.length
    ? `${number(found.length)} of ${number(rewrites.length)}`
    : `${number(rewrites.length)} applied, nodes ${nodes}`;
  const summary = html("summary", {},
    html("span", { class: "count" }, count), html("b", {}, rule), html("span", {}, equation));
  const cards = html("div", { class: "cards" });
  const details = html("details", {}, summary, cards);
  details.ontoggle = () => cards.hasChildNodes() || details.append(paged(cards, found, card, CARDS_AT_ONCE));
  if (isOpen) {
    details.open = true;
    details.ontoggle();
  }
  return details;
}

function table({ title, caption, columns, right }, rows) {
  const line = (tag) => (cells) => html("tr", {}, ...cells.map((text, index) =>
    html(tag, { class: `${right.includes(index) ? "right" : ""} ${text.length < 36 ? "short" : ""}` }, text)));
  const body = html("tbody", {});
  return html("section", {},
    html("h2", {}, title, html("small", {}, number(rows.length))), html("p", { class: "caption" }, caption),
    html("table", {}, html("thead", {}, line("th")(columns)), body), paged(body, rows, line("td"), ROWS_AT_ONCE));
}

const searchable = new WeakMap();
function matching(items, heading, terms) {
  const missing = terms.filter((term) => !heading.toLowerCase().includes(term));
  return items.filter((item) => missing.every((term) => {
    if (!searchable.has(item)) {
      searchable.set(item, item.flat(2).filter((part) => typeof part === "string").join(" ").toLowerCase());
    }
    return searchable.get(item).includes(term);
  }));
}

function show(query) {
  const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
  const groups = data.groups.map((each) => [each, matching(each.rewrites, each.rule, terms)])
    .filter(([, found]) => found.length);
  const tables = data.tables.map((each) => [each, matching(each.rows, each.title, terms)])
    .filter(([, rows]) => rows.length);
  const total = groups.reduce((sum, [, found]) => sum + found.length, 0);
  document.getElementById("found").textContent = terms.length ? `${number(total)} found` : number(total);
  document.getElementById("groups").replaceChildren(
    ...groups.map(([each, found], index) => group(each, found, index < (terms.length ? 3 : 1))));
  document.getElementById("tables").replaceChildren(...tables.map(([each, rows]) => table(each, rows)));
}

const search = document.getElementById("search");
search.oninput = () => show(search.value);
search.value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
search.oninput();

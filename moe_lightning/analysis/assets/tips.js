"use strict";
// Figures on demand, alike for a mouse, a finger and a keyboard.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const hideTip = () => (byId("tip").hidden = true);

// Below `box`, a place in the viewport, or above it if there is no room. It scrolls with the page.
function showTip(text, box) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: false });
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = 0; // so that it is measured at its full width
  const [below, above] = [box.bottom + 8, box.top - 8 - tip.offsetHeight];
  const top = below + tip.offsetHeight > clientHeight && above > 0 ? above : below;
  tip.style.left = `${scrollX + clamp(box.left, 4, clientWidth - tip.offsetWidth - 4)}px`;
  tip.style.top = `${scrollY + top}px`;
}

// `show` puts up the tip for a pointer's event. A finger leaves as soon as it lifts, so its tip stays.
function followPointer(node, show) {
  node.classList.add("has-tip");
  node.onpointermove = (event) => event.pointerType === "mouse" && show(event);
  node.addEventListener("click", show);
  node.onpointerleave = (event) => event.pointerType === "mouse" && hideTip();
}

function withTip(node, describe) {
  const show = () => showTip(describe(), node.getBoundingClientRect());
  followPointer(node, show);
  return Object.assign(node, { onfocus: show, onblur: hideTip });
}

// The index of the item that lies nearest to `items[index]` in the line below it (`down` is 1) or above it (-1).
function inNextLine(items, index, down) {
  const firstBox = (item) => item.getClientRects()[0]; // an item that wraps has several
  const middle = (box) => box.left + box.width / 2;
  const isPast = (box, line) => down * (box.top - line.top) > line.height / 2;
  const start = firstBox(items[index]);
  let line = null;
  let nearest = { index, distance: Infinity };
  for (let other = index + down; items[other]; other += down) {
    const box = firstBox(items[other]);
    if (!isPast(box, start)) continue;
    line ??= box;
    if (isPast(box, line)) break;
    const distance = Math.abs(middle(box) - middle(start));
    if (distance < nearest.distance) nearest = { index: other, distance };
  }
  return nearest.index;
}

// Tab stops at one of `items`, and the arrow keys, Home and End reach the others.
function oneTabStop(items) {
  items.forEach((item, index) => {
    item.tabIndex = index ? -1 : 0;
    item.addEventListener("focus", () => {
      items.find((other) => other.tabIndex === 0).tabIndex = -1;
      item.tabIndex = 0;
    });
    item.onkeydown = (event) => {
      const [down, right] = STEPS[event.key] ?? [];
      const byArrow = down ? inNextLine(items, index, down) : index + right;
      const next = { Home: 0, End: items.length - 1 }[event.key] ?? byArrow;
      if (Number.isNaN(next) || event.altKey) return;
      event.preventDefault();
      items[next]?.focus();
    };
  });
  return items;
}

// A drawing of `size` cells, [rows, columns], of which the pointer or the arrow keys choose one.
// `cellAt` gets a place in the drawing, and `boxOf` gives a cell's [left, top, width, height] there.
function withCursor(drawing, { size, start = [0, 0], cellAt, boxOf, describe, onPick }) {
  const cursor = Object.assign(document.createElement("div"), { className: "cursor" });
  const frame = Object.assign(document.createElement("div"), { className: "frame" });
  let cell = start;
  function show(next, reveal = false) {
    cell = next;
    const { style } = cursor;
    [style.left, style.top, style.width, style.height] = boxOf(...cell).map((pixels) => `${pixels}px`);
    if (reveal) cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
    showTip(describe(...cell), cursor.getBoundingClientRect());
  }
  function under({ clientX, clientY }) {
    const { left, top } = drawing.getBoundingClientRect();
    const found = cellAt(clientX - left, clientY - top);
    return found.every((place, axis) => place >= 0 && place < size[axis]) ? found : null;
  }
  followPointer(drawing, (event) => (under(event) ? show(under(event)) : hideTip()));
  drawing.onclick = (event) => under(event) && onPick?.(...under(event));
  drawing.onkeydown = (event) => {
    const step = STEPS[event.key];
    if (event.altKey || !(step || ["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    if (step) show(cell.map((place, axis) => clamp(place + step[axis], 0, size[axis] - 1)), true);
    else onPick?.(...cell);
  };
  Object.assign(drawing, { tabIndex: 0, onblur: hideTip });
  drawing.addEventListener("focus", () => show(cell, drawing.matches(":focus-visible")));
  frame.append(drawing, cursor);
  return frame;
}

addEventListener("pointerdown", (event) => event.target.closest(".has-tip") || hideTip());
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());

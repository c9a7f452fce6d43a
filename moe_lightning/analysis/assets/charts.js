// Drawing. Text reaches the page only as text nodes or canvas text, so no token is ever read as markup.

const BLUE_WHITE_RED = [[33, 102, 172], [146, 197, 222], [247, 247, 247], [244, 165, 130], [178, 24, 43]];
const WHITE_GREEN = [[247, 252, 245], [161, 217, 155], [49, 163, 84], [0, 68, 27]];
const NO_VALUE = [205, 205, 205];

const range = (count) => Array.from({ length: count }, (_, index) => index);
const fixed = (value, digits = 2) => (value == null ? "–" : value.toFixed(digits));
const signed = (value, digits) => (value > 0 ? "+" : "") + fixed(value, digits);
const percent = (value, digits = 0) => (value == null ? "–" : `${(100 * value).toFixed(digits)}%`);
const largest = (rows) => rows.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 0);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const captionOf = (target) => target.closest("section").querySelector("h2").textContent;

function fillTable(table, headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  for (const { cells } of body.rows) headings.forEach((heading, column) => (cells[column].dataset.label = heading));
  table.replaceChildren(element("thead", {}, row("th", headings)), body);
  return [...body.rows];
}

// `stops` are the values at the bottom, in the middle and at the top of `colours`.
function paint(value, colours, [low, middle, high]) {
  if (value == null) return NO_VALUE;
  const half = value < middle ? (value - low) / (middle - low) : 1 + (value - middle) / (high - middle || 1);
  const place = Math.min(Math.max(half / 2, 0), 1) * (colours.length - 1);
  const index = Math.min(Math.floor(place), colours.length - 2);
  return colours[index].map((from, c) => Math.round(from + (place - index) * (colours[index + 1][c] - from)));
}

// A canvas, because 128 by 128 cells are too many elements. Its columns are always experts.
// `isUnsure` puts a dot in a cell, and `remark` adds to its tip.
function heatMap(target, options) {
  const { values, rows, rowName, colours, stops, format, square, onPick, marked, isUnsure, remark } = options;
  if (!target) return;
  const canvas = element("canvas", { id: `${target.id}-map`, role: "img", ariaLabel: captionOf(target) });
  const pen = canvas.getContext("2d");
  const font = "12px system-ui, sans-serif";
  const room = target.clientWidth < 500 ? 14 : 28;
  const labels = rows.map(String).map((row) => (row.length > room ? `…${[...row].slice(1 - room).join("")}` : row));
  pen.font = font;
  const left = 26 + Math.ceil(Math.max(...labels.map((label) => pen.measureText(label).width)));
  const columns = values[0].length;
  const fitting = Math.floor(((target.clientWidth - left - 4) / columns) * devicePixelRatio) / devicePixelRatio;
  const width = clamp(fitting, 1 / devicePixelRatio, 60); // whole pixels of the screen, so that no seams show
  const height = square ? Math.min(width, 40) : rows.length > 12 ? 16 : 28;
  const bottom = rows.length * height;
  const size = [Math.ceil(Math.max(left + columns * width + 4, 280)), bottom + 54];
  const scaleLeft = Math.min(left + 50, size[0] - 220);
  [canvas.width, canvas.height] = size.map((pixels) => pixels * devicePixelRatio);
  [canvas.style.width, canvas.style.height] = size.map((pixels) => `${pixels}px`);
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font, textBaseline: "middle" });
  const write = (text, x, y, textAlign = "center", fillStyle = "#57606a") =>
    Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
  const stride = (room, cell) => 2 ** Math.max(0, Math.ceil(Math.log2(room / cell)));

  values.forEach((row, r) => {
    row.forEach((value, c) => {
      const [x, y, rgb] = [left + c * width, r * height, paint(value, colours, stops)];
      pen.fillStyle = `rgb(${rgb})`;
      pen.fillRect(x, y, width, height);
      const ink = rgb[0] + rgb[1] + rgb[2] < 390 ? "white" : "black";
      const number = width >= 44 && value != null ? format(value) : "";
      const text = isUnsure?.(r, c) ? `•${number}` : number;
      if (text) write(text, x + width / 2, y + height / 2, "center", ink);
    });
    if (r % stride(14, height) === 0) write(labels[r], left - 5, Math.max(6, (r + 0.5) * height), "right");
  });
  for (let c = 0; c < columns; c += stride(30, width)) write(c, left + (c + 0.5) * width, bottom + 10);
  write("expert", left + (columns * width) / 2, bottom + 25);
  pen.save();
  pen.rotate(-Math.PI / 2);
  write(rowName, -Math.max(bottom / 2, 20), 7);
  pen.restore();
  for (const x of range(160)) {
    const [from, to] = x < 80 ? stops : stops.slice(1);
    pen.fillStyle = `rgb(${paint(from + ((x % 80) / 80) * (to - from), colours, stops)})`;
    pen.fillRect(scaleLeft + x, bottom + 38, 1, 10);
  }
  write(format(stops[0]), scaleLeft - 5, bottom + 43, "right");
  write(format(stops[2]), scaleLeft + 165, bottom + 43, "left");
  if (marked) {
    const [r, c] = marked;
    pen.strokeRect(left + (c ?? 0) * width + 0.5, r * height + 0.5, width * (c == null ? columns : 1) - 1, height - 1);
  }

  const frame = withCursor(canvas, {
    size: [rows.length, columns],
    start: marked?.map((place) => place ?? 0),
    cellAt: (x, y) => [Math.floor(y / height), Math.floor((x - left) / width)],
    boxOf: (r, c) => [left + c * width, r * height, width, height],
    describe: (r, c) => `${rowName} ${rows[r]}, expert ${c}: ${format(values[r][c])}${remark?.(r, c) ?? ""}`,
    onPick,
  });
  const scrolled = target.scrollLeft;
  target.replaceChildren(frame);
  target.scrollLeft = scrolled;
}

// Shares from 0 to 1 against steps: one line for each name, and the `marked` one in front.
function shareCurves(target, { steps, curves, names, marked, chance }) {
  if (!target) return;
  const [width, height, left, right, top, bottom] = [target.clientWidth, 220, 44, 24, 8, 36];
  const x = (step) => left + ((width - left - right) * step) / steps.at(-1);
  const y = (share) => top + (height - top - bottom) * (1 - share);
  const label = (text, at, anchor) => shape("text", { x: at[0], y: at[1], "text-anchor": anchor }, text);
  const level = (share, style) => shape("path", { d: `M${left} ${y(share)}H${width - right}`, ...style });
  const line = (curve, stroke, thickness) => {
    const points = curve.map((share, i) => `${x(steps[i])},${y(share)}`).join(" ");
    return shape("polyline", { points, stroke, "stroke-width": thickness, fill: "none" });
  };
  const quarters = [0, 0.25, 0.5, 0.75, 1];
  const ticks = new Set(quarters.map((part) => Math.round(part * steps.at(-1))));
  const chart = shape(
    "svg",
    { id: `${target.id}-chart`, width, height, role: "img", "aria-label": captionOf(target) },
    ...quarters.map((share) => level(share, { stroke: "#eef1f4" })),
    ...quarters.map((share) => label(percent(share), [left - 6, y(share) + 4], "end")),
    ...[...ticks].map((step) => label(step, [x(step), y(0) + 16], "middle")),
    label(`step; in red, ${names[marked]}`, [width / 2, height - 4], "middle"),
    level(chance, { stroke: "#57606a", "stroke-dasharray": "4 4" }),
    label("chance", [width - right, y(chance) + (chance < 0.5 ? -5 : 14)], "end"),
    ...curves.map((curve) => line(curve, "#b6bec8", 1)),
    line(curves[marked], "#b2182b", 2.5),
  );
  const frame = withCursor(chart, {
    size: [1, steps.length],
    cellAt: (place) => {
      const away = steps.map((step) => Math.abs(x(step) - place));
      return [0, away.indexOf(Math.min(...away))];
    },
    boxOf: (_, i) => [x(steps[i]) - 3, y(curves[marked][i]) - 3, 6, 6],
    describe: (_, i) => `${names[marked]}, step ${steps[i]}: ${percent(curves[marked][i], 1)}`,
  });
  target.replaceChildren(frame);
}

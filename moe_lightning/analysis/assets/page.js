// The page: what each section shows for the selected layer and expert.

const analysis = JSON.parse(byId("analysis").textContent);
const { layers, num_experts: numExperts, top_k: topK, knockouts, saturation } = analysis;
const expertsIn = (layer) => layer.usage.length; // numExperts is the most that any layer has
const layerNumbers = layers.map((layer) => layer.layer);

const ordinal = (n) => n + ({ one: "st", two: "nd", few: "rd" }[ORDINALS.select(n)] ?? "th");
const ORDINALS = new Intl.PluralRules("en", { type: "ordinal" });
const CHOICES = {
  layer: layerNumbers.map((number) => new Option(number)),
  expert: ["all", ...range(numExperts)].map((expert) => new Option(expert)),
  rank: [...range(topK).map((k) => new Option(k ? `${ordinal(k + 1)} largest` : "largest", k + 1)), new Option("any")],
};
const PALETTE = ["#8ec7f0", "#ffbe7d", "#9bdb8f", "#ff9d9a", "#cbb2ec", "#f4e06d", "#86dcd2", "#d7b5a6"];

// Past the palette, steps of the golden angle keep neighbours apart.
function colourOf(expert) {
  if (numExperts <= PALETTE.length) return PALETTE[expert];
  return `hsl(${(expert * 137.5) % 360} 70% ${[80, 70, 88][expert % 3]}%)`;
}

// `rank` is null for any.
function selection() {
  const { value } = byId("expert");
  return {
    index: byId("layer").selectedIndex,
    expert: value === "all" ? null : Number(value),
    rank: byId("rank").value === "any" ? null : byId("rank").selectedIndex,
  };
}

// The address holds the choice, so that Back, a reload and a link all show the same.
function chosen() {
  draw();
  const values = Object.keys(CHOICES).map((id) => [id, byId(id).value]);
  history.replaceState(null, "", `#${new URLSearchParams(values)}`);
}

function followAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  for (const id of Object.keys(CHOICES)) {
    byId(id).selectedIndex = Math.max(0, [...byId(id).options].findIndex(({ value }) => value === wanted.get(id)));
  }
  draw();
}

function select(index, expert) {
  byId("layer").selectedIndex = index;
  byId("expert").value = expert ?? "all";
  chosen();
}

function chip(place, expert, now) {
  const isSelected = expert === now.expert;
  const onclick = () => select(now.index, isSelected ? null : expert);
  const properties = { id: `${place}-${expert}`, className: "chip", ariaPressed: isSelected, onclick };
  const node = element("button", { ...properties, ariaLabel: `expert ${expert}` }, expert);
  node.style.background = colourOf(expert);
  return node;
}

function byExpert({ expert, rank }) {
  return (route) => {
    const shown = (rank == null ? route : route.slice(rank, rank + 1)).find((each) => each === (expert ?? each));
    return shown == null ? "transparent" : colourOf(shown);
  };
}

// `colourOfRoute` gets a token's experts.
function routedText(text, index, colourOfRoute) {
  const [experts, weights] = [text.experts[index], text.weights[index]];
  const colour = (token) => colourOfRoute(experts[token]);
  const describe = (token) => {
    const routes = experts[token].map((expert, k) => `\n  expert ${expert}  ${fixed(weights[token][k], 3)}`);
    return text.tokens[token] + (routes.join("") || "\n  no expert");
  };
  const block = element("div", { className: "routed" });
  let next = 0;
  for (const piece of text.pieces) {
    const tokens = range(piece.tokens).map(() => next++);
    const stripes = tokens.map((token, i) => `${colour(token)} 0 ${(100 * (i + 1)) / tokens.length}%`);
    // A subword may hold a line end and the next line's indentation.
    const shown = piece.text.includes("\n") ? piece.shown.replace(/↵(?=.)/g, "↵\n") : piece.shown;
    const span = element("span", {}, shown);
    span.style.background = tokens.length > 1 ? `linear-gradient(${stripes})` : colour(tokens[0]);
    block.append(withTip(span, () => tokens.map(describe).join("\n")));
    if (piece.text.endsWith("\n")) block.append("\n");
  }
  oneTabStop([...block.children]);
  return [element("h3", {}, text.name), block];
}

function drawMaps(now) {
  const layer = layers[now.index];
  const colours = BLUE_WHITE_RED;
  const byLayer = { rows: layerNumbers, rowName: "layer", colours, onPick: select, marked: [now.index, now.expert] };
  const load = layers.map(({ usage }) =>
    range(numExperts).map((expert) => (expert < usage.length ? usage[expert] * usage.length : null)),
  );
  heatMap(byId("usage"), { ...byLayer, values: load, stops: [0, 1, Math.max(2, largest(load))], format: fixed });
  if (knockouts) {
    const most = largest(knockouts.increase);
    const format = (value) => signed(value, most < 0.01 ? 4 : 3);
    const { increase: values, standard_error: errors } = knockouts;
    const isUnsure = (r, c) => values[r][c] != null && !(Math.abs(values[r][c]) > 2 * (errors[r][c] ?? Infinity));
    heatMap(byId("knockouts"), { ...byLayer, values, stops: [-most, 0, most], format, isUnsure, remark: noiseOf });
  }
  const pairs = { rows: range(expertsIn(layer)), rowName: "expert", square: true };
  const busiest = largest(layer.co_activation ?? []);
  heatMap(byId("co-activation"), {
    ...pairs,
    values: layer.co_activation,
    colours: WHITE_GREEN,
    stops: [0, busiest / 2, busiest],
    format: percent,
  });
  heatMap(byId("similarity"), { ...pairs, values: layer.similarity, colours, stops: [-1, 0, 1], format: fixed });
  const chance = layer.experts_per_token / expertsIn(layer);
  byId("pair-chance")?.replaceChildren(percent(layer.co_activation_chance));
  byId("domain-chance")?.replaceChildren(percent(chance));
  heatMap(byId("domain-shares"), {
    values: layer.domain_shares,
    rows: analysis.sources,
    rowName: "source",
    colours,
    stops: [0, chance, Math.max(Math.min(1, 2 * chance), largest(layer.domain_shares))],
    format: percent,
  });
  if (saturation) {
    const names = layerNumbers.map((number) => `layer ${number}`);
    shareCurves(byId("saturation"), { ...saturation, curves: saturation.layers, names, marked: now.index });
  }
}

// Drawing replaces elements, so the focus goes to the new one with the same id.
function keepingFocus(redraw) {
  const { id } = document.activeElement;
  hideTip();
  redraw();
  if (id) byId(id)?.focus({ preventScroll: true });
}

function draw() {
  const anyRank = CHOICES.rank.at(-1);
  anyRank.disabled = byId("expert").value === "all";
  if (anyRank.disabled && anyRank.selected) byId("rank").selectedIndex = 0;
  const now = selection();
  const subject = now.expert == null ? "by the expert with" : `where expert ${now.expert} has`;
  byId("coloured").textContent = now.rank == null ? subject : `${subject} the`;
  for (const node of document.querySelectorAll(".layer-number")) node.textContent = layerNumbers[now.index];
  const experts = range(expertsIn(layers[now.index]));
  keepingFocus(() => {
    byId("legend").replaceChildren(...experts.map((expert) => chip("legend", expert, now)));
    byId("texts").replaceChildren(...analysis.texts.flatMap((text) => routedText(text, now.index, byExpert(now))));
    if (analysis.varies) drawDemand(now);
    drawLayers(now);
    drawExperts(now);
    drawMaps(now);
  });
}

for (const [id, options] of Object.entries(CHOICES)) {
  byId(id).append(...options);
  byId(id).onchange = chosen;
}
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // which would put the section in the address, in place of the choice
    const section = Object.assign(document.querySelector(link.hash), { tabIndex: -1 });
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  };
}
document.querySelector(".maps").classList.toggle("wide", numExperts > 32);
let drawnWidth = innerWidth; // a phone changes its height whenever it scrolls
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) keepingFocus(() => drawMaps(selection()));
  drawnWidth = innerWidth;
});
addEventListener("hashchange", followAddress);
if (analysis.by_token) drawExplained();
drawInterventions();
followAddress();

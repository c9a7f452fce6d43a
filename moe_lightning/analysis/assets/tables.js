// The page's tables. They draw what page.js reads and selects.

const INTERVENTIONS = {
  learned: "learned routes",
  by_token: "a fixed table on the token",
  random: "random experts",
  shuffled: "routes shuffled among tokens",
};

function tokenWith(figure, { token, count }) {
  const parts = [element("bdi", {}, token), element("small", {}, figure)];
  return withTip(element("span", { className: "typical" }, ...parts), () => `${count} occurrences`);
}

const tokenList = (nodes) => element("div", {}, ...oneTabStop(nodes));

function drawDemand({ index }) {
  const layer = layers[index];
  const most = Math.max(1, layer.tokens_by_experts.findLastIndex((share) => share >= 0.01));
  const shade = (count) => `hsl(28 95% ${100 - 45 * Math.min(1, count / most)}%)`;
  const numbers = layer.tokens_by_experts.map((share, count) => {
    const node = tokenWith(percent(share, 1), { token: count, count: Math.round(share * analysis.routed_tokens) });
    node.firstChild.style.background = shade(count);
    return node;
  });
  const tokens = (ranked) => tokenList(ranked.map((each) => tokenWith(fixed(each.experts), each)));
  const rows = [
    ["experts", tokenList(numbers)],
    ["most", tokens(layer.most_experts)],
    ["fewest", tokens(layer.fewest_experts)],
  ];
  fillTable(byId("demand-table"), ["mean", fixed(layer.experts_per_token)], rows);
  const texts = analysis.texts.flatMap((text) => routedText(text, index, (route) => shade(route.length)));
  byId("demand-texts").replaceChildren(...texts);
}

function bar(share, ...children) {
  const node = element("div", { className: "bar" }, ...children);
  node.style.width = percent(share, 1);
  return node;
}

function drawExplained() {
  const rows = analysis.by_token.explained.map((figure, index) => {
    const { value, chance } = figure ?? {};
    const bars = value ? bar(value, bar(Math.min(1, chance / value))) : "";
    return [layerNumbers[index], percent(value, 1), percent(chance, 1), bars];
  });
  fillTable(byId("explained"), ["layer", "explained", "chance", ""], rows);
}

function drawInterventions() {
  const { learned } = analysis.interventions;
  const losses = Object.entries(analysis.interventions);
  const worst = Math.max(0.01, ...losses.map(([, loss]) => loss - learned));
  const rows = losses.map(([name, loss]) => {
    const change = name === "learned" || loss == null || learned == null ? null : loss - learned;
    const count = Number(name.replace("top_", ""));
    const experts = `${analysis.varies ? "up to " : ""}${count} expert${count > 1 ? "s" : ""} for each token`;
    return [INTERVENTIONS[name] ?? experts, fixed(loss, 4), signed(change, 4), bar(change > 0 ? change / worst : 0)];
  });
  fillTable(byId("interventions"), ["routing", "loss", "change", ""], rows);
}

function drawLayers(now) {
  const besideChance = (figure) => (figure ? `${percent(figure.value, 1)} (${percent(figure.chance, 1)})` : "–");
  const limits = new Set(layers.map((layer) => fixed(Math.log(expertsIn(layer)))));
  const most = `(of ${[...limits].join(" or ")})`;
  const columns = {
    layer: ({ layer }) => element("button", { id: `layer-${layer}`, ariaLabel: `layer ${layer}` }, layer),
    ...(analysis.varies && { "experts per token": (layer) => fixed(layer.experts_per_token) }),
    "maximum violation": (layer) => fixed(layer.max_violation),
    "dead experts": (layer) => layer.dead_experts,
    [`usage entropy ${most}`]: (layer) => fixed(layer.usage_entropy),
    ...(!analysis.left_out.router_logits && {
      [`router entropy ${most}`]: (layer) => fixed(layer.router_entropy),
      "largest logit": (layer) => fixed(layer.largest_logit, 1),
    }),
    "vocabulary specialisation (chance)": (layer) => besideChance(layer.vocabulary_specialization),
    ...(analysis.sources.length > 1 && {
      "domain specialisation (chance)": (layer) => besideChance(layer.domain_specialization),
    }),
  };
  const cells = layers.map((layer) => Object.values(columns).map((cell) => cell(layer)));
  fillTable(byId("layer-table"), Object.keys(columns), cells).forEach((row, index) => {
    row.classList.toggle("selected", index === now.index);
    row.onclick = () => select(index, now.expert);
  });
  oneTabStop([...byId("layer-table").querySelectorAll("button")]);
}

function noiseOf(index, expert) {
  const error = knockouts?.standard_error[index][expert];
  return error == null ? "" : ` ± ${fixed(error, 4)}`;
}

function drawExperts(now) {
  const layer = layers[now.index];
  const typical = (each) => tokenWith(percent(each.share), each);
  const columns = {
    expert: (expert) => chip("row", expert, now),
    load: (expert) => fixed(layer.usage[expert] * expertsIn(layer)),
    ...(knockouts && {
      "knocked out": (expert) => signed(knockouts.increase[now.index][expert], 4) + noiseOf(now.index, expert),
    }),
    chance: (expert) => percent(layer.usage[expert] * layer.experts_per_token, 1),
    "typical tokens": (expert) =>
      layer.typical_tokens[expert].length ? tokenList(layer.typical_tokens[expert].map(typical)) : "none",
  };
  const cells = range(expertsIn(layer)).map((expert) => Object.values(columns).map((cell) => cell(expert)));
  const rows = fillTable(byId("expert-table"), Object.keys(columns), cells);
  if (!rows[now.expert]) return;
  rows[now.expert].classList.add("selected");
  byId("expert-table").parentElement.scrollTop = rows[now.expert].offsetTop - 80;
}

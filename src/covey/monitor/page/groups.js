// The browser of groups.

const rewardsOf = (group) => group.episodes.map((episode) => episode.reward).filter(known);
const isMixed = (group) => new Set(rewardsOf(group)).size > 1;
const KINDS = {
  "": () => true,
  mixed: isMixed,
  flat: (group) => !isMixed(group),
  cut: (group) => group.episodes.some((episode) => episode.finish === "length"),
};

const chosenStep = () => runs[byId("group-run").value].rollouts[byId("group-step").value];

/** An image by its path in the run's logs. Past a step's first images there is only a note. */
function thumbnail(link) {
  const src = chosenStep().thumbnails[link], title = link.replace("../", "");
  return Object.assign(src ? el("img") : el("span.tag", "image"), { title }, src && { src, alt: "image" });
}

const turns = (list) => list.map(([role, text, ...images]) => el("div.turn",
  role && el("b", role), images.length > 0 && el("div.images", images.map(thumbnail)), text));
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** One of an episode's several branches, without the messages that are shown above it. */
function branchBlock(branch, index) {
  const start = known(branch.parent)
    ? `after ${counted(branch.shared, "message")} of branch ${branch.parent + 1}`
    : branch.shared ? "after the prompt" : "from the start";
  return el("div.branch",
    el("div.origin", el("b", `Branch ${index + 1}`), `, ${start}: ${counted(branch.tokens, "token")}`),
    turns(branch.turns));
}

function advantage(value, largest) {
  if (!known(value)) return el("span.quiet", "not in the loss");
  const bar = styled(el("i"), {
    width: `${(50 * Math.abs(value)) / (largest || 1)}%`, [value < 0 ? "right" : "left"]: "50%",
  });
  const tone = value > 0 ? ".good" : value < 0 ? ".bad" : "";
  return el(`span.advantage${tone}`, (value > 0 ? "+" : "") + figure(value), el("span.axis", bar));
}

function episodeRow(episode, largest) {
  const parts = Object.entries(episode.rewards ?? {});
  const { branches } = episode, branched = branches.length > 1;
  const notes = [
    branched && `${branches.length} branches`,
    episode.finish === "length" && "cut off",
    episode.injected && "reference response",
    episode.failure && `failed: ${episode.failure}`,
    ...(parts.length > 1 ? parts.map(([name, score]) => `${name} ${figure(score, 2)}`) : []),
  ].filter(Boolean);
  return el("div.episode",
    el("span", figure(episode.reward)), advantage(episode.advantage, largest),
    el("span.quiet", count(branches.reduce((sum, branch) => sum + branch.tokens, 0))),
    el("div",
      el("div.text", branched ? branches.map(branchBlock) : turns(branches[0].turns)),
      el("div.notes", notes.map((note) => el("span.tag", note)))));
}

const questionOf = (group) => group.prompt.at(-1)?.[1] || `Example ${group.id}`;

/** The length of the whole lines that all these begin with, such as a template's instructions. */
function sharedLines(texts) {
  const [first] = texts;
  let size = 0;
  while (size < first?.length && texts.every((text) => text[size] === first[size])) size += 1;
  return size < first?.length ? first.slice(0, size).lastIndexOf("\n") + 1 : 0;
}

/** `scale` has the step's lowest and highest reward, its largest advantage, and its shared lines. */
function groupCard(group, scale) {
  const square = ({ reward }) => {
    const share = (100 * (reward - scale.low)) / (scale.high - scale.low);
    const background = `color-mix(in srgb, var(--good) ${share}%, var(--line))`;
    return styled(el("i"), known(reward) ? { background } : {});
  };
  const card = el("details.card.group", el("summary",
    group.prompt.flatMap(([, , ...images]) => images).slice(-1).map(thumbnail),
    el("span.question", questionOf(group).slice(scale.shared)),
    el("span.scores", group.episodes.map(square)),
    el("span.mean", figure(mean(rewardsOf(group)), 2))));
  const facts = [["example", String(group.id)], ...(known(group.answer) ? [["gold answer", group.answer]] : [])];
  card.append(el("div.inside",
    el("div.prompt", el("div.text", turns([...group.prompt, ...facts]))),
    el("div.episode.names", ["Reward", "Advantage", "Tokens", "Completion"].map((name) => el("span", name))),
    group.episodes.map((episode) => episodeRow(episode, scale.largest))));
  return card;
}

function listGroups() {
  const all = chosenStep()?.groups ?? [];
  const episodes = all.flatMap((group) => group.episodes);
  const rewards = all.flatMap(rewardsOf);
  const scale = {
    low: Math.min(0, ...rewards), high: Math.max(1, ...rewards),
    shared: sharedLines(all.map(questionOf)),
    largest: Math.max(0, ...episodes.map((episode) => Math.abs(episode.advantage ?? 0))),
  };
  const wanted = byId("group-search").value.toLowerCase();
  const turnsOf = (episode) => episode.branches.flatMap((branch) => branch.turns);
  const holds = (group) => [group.prompt, ...group.episodes.map(turnsOf)]
    .flat().some(([, text]) => text.toLowerCase().includes(wanted));
  const found = all.filter(KINDS[byId("group-kind").value]).filter((group) => !wanted || holds(group));
  const cards = found.map((group) => groupCard(group, scale));
  if (cards.length) cards[Math.max(found.findIndex(isMixed), 0)].open = true;
  const nothing = all.length ? "No group of this step matches." : "The run folder has no rollouts.";
  byId("group-list").replaceChildren(...(cards.length ? cards : [el("p.card.quiet", nothing)]));
}

function showGroups() {
  const run = byId("group-run"), step = byId("group-step");
  run.append(...runs.map(({ name }, index) => new Option(name, index)));
  run.hidden = !comparing;
  run.onchange = () => {
    const { rollouts } = runs[run.value];
    step.replaceChildren(...rollouts.map((rollout, index) => new Option(`Step ${rollout.step}`, index)));
    step.selectedIndex = rollouts.length - 1;
    step.hidden = !rollouts.length;
    listGroups();
  };
  step.onchange = byId("group-kind").onchange = byId("group-search").oninput = listGroups;
  run.onchange();
}

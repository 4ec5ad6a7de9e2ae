const $ = selector => document.querySelector(selector);
const { key, auditKey, classes, pictures, examples, command, isAudit, given } = JSON.parse($("#data").textContent);
const MATCHES = 200, TILES = 24, STORED = `bcn_keras.review.${key}`;
const OF_AUDITS = `bcn_keras.audit.${auditKey}`;
// The milliseconds that it takes to see what has just appeared.
const TO_SEE_ONE = 250, TO_SEE_A_GRID = 600;
// In place of a label. The last two leave a picture undecided.
const DISCARDED = null, UNTICKED = false, WITHDRAWN = 0;
const CANNOT_TELL = "?";  // An audit's answer for a hard picture, which must not be skipped.
const known = new Set(classes), everyPlace = [...pictures.keys()];
const FIRST_OWN_KEY = pictures.reduce((most, each) => Math.max(most, each.choices.length), 0) + 1;

// Clusters have numbers, and come before the classes.
const piles = [...new Set(pictures.map(each => each.pile))].filter(pile => pile !== null);
const isCluster = pile => typeof pile === "number";
piles.sort((a, b) => isCluster(b) - isCluster(a) || (isCluster(a) ? a - b : a.localeCompare(b)));

const state = {
  // Every decision in order, as [picture, label, whether it was made with the one before].
  // A later one overrules, and undo takes the last off.
  steps: [],
  own: [],  // The classes named here. Each keeps its place, and so its number key.
  unticked: [],  // The pictures whose tick has been taken off in the grid.
  refused: {},  // For each picture that was unticked when a grid was accepted, that grid's class.
  place: 0,
  pile: 0,
  inGrid: piles.length > 0 && piles.every(isCluster),
  saved: {},  // The name of the last file, its number, and the decisions that it holds.
};
let decisions, tiles = [], offered = new Map(), asking, lastKey = {};

// The work

function storing(action) {
  try { action(localStorage); } catch { $("#problem").hidden = false; }
}

function load() {
  if (!state.steps.length) takeOver(given);
  storing(storage => {
    Object.assign(state, JSON.parse(storage.getItem(STORED)));
    if (isAudit) takeOver(JSON.parse(storage.getItem(OF_AUDITS)) ?? {});
  });
  draw();
}

function change(changes) {
  Object.assign(state, changes);
  draw();
  store();
}

function store() {
  storing(storage => {
    // First, since another tab reads both as soon as either changes.
    if (isAudit) storage.setItem(OF_AUDITS, JSON.stringify(handOn(JSON.parse(storage.getItem(OF_AUDITS)) ?? {})));
    storage.setItem(STORED, JSON.stringify(state));
  });
}

// A larger audit begins with the smaller one, so the pages of audits share their labels by picture.
const identity = at => pictures[at].digest + pictures[at].box;

function takeOver(labels) {
  takeStock();
  const others = everyPlace.filter(at => identity(at) in labels && labels[identity(at)] !== decisions.get(at));
  state.steps.push(...others.map(at => [at, labels[identity(at)], false]));
  takeStock();
  if (others.length) state.place = undecidedFrom(0);
}

function handOn(labels) {
  for (const at of everyPlace) labels[identity(at)] = decisions.get(at);  // JSON drops the undecided.
  return labels;
}

function record(steps) {
  state.steps.push(...steps.map(([at, label], i) => [at, label, i > 0]));
  takeStock();
}

function takeStock() {
  decisions = new Map([...new Map(state.steps)].filter(([, label]) => label || label === DISCARDED));
  const used = new Set(decisions.values());
  for (const label of used) {
    if (label === DISCARDED || label === CANNOT_TELL || known.has(label) || state.own.includes(label)) continue;
    const free = state.own.findIndex(name => !used.has(name));
    state.own[free < 0 ? state.own.length : free] = label;
  }
}

const isTicked = at => !state.unticked.includes(at);
const placesOf = name => [...decisions].filter(([, label]) => label === name).map(([at]) => at);
const isSetAside = at => state.steps.findLast(([place]) => place === at)?.[1] === UNTICKED;
const setAside = () => [...new Map(state.steps)].filter(([, label]) => label === UNTICKED).map(([at]) => at);
const ownClasses = () => state.own.filter(name => placesOf(name).length);
const undecidedFrom = start => everyPlace.find(at => at >= start && !decisions.has(at)) ?? pictures.length;

function decide(label) {
  if (label === undefined || (state.inGrid && !tiles.length)) return;
  if (state.inGrid) {
    for (const at of tiles.filter(at => !isTicked(at))) state.refused[at] = label;
    record(tiles.map(at => [at, isTicked(at) ? label : UNTICKED]));
    const waiting = waitingByPile(), next = piles.findIndex((pile, i) => i >= state.pile && waiting.has(pile));
    change({ pile: next < 0 ? Math.max(piles.findIndex(pile => waiting.has(pile)), 0) : next });
  } else if (state.place < pictures.length) {
    const wasSetAside = isSetAside(state.place);
    record([[state.place, label]]);
    // After one that was unticked come the others.
    change({ place: (wasSetAside ? setAside()[0] : undefined) ?? undecidedFrom(state.place + 1) });
  }
}

function lastTurn() {
  return state.steps.slice(Math.max(state.steps.findLastIndex(([, , isJoined]) => !isJoined), 0));
}

function undo() {
  const turn = lastTurn();
  if (!turn.length) return;
  const [[at]] = state.steps.splice(-turn.length);
  change(state.inGrid ? { pile: Math.max(piles.indexOf(pictures[at].pile), 0) } : { place: at });
}

function move(by) {
  if (state.inGrid) change({ pile: (state.pile + by + piles.length) % piles.length });
  else if (isAudit && by > 0 && !decisions.has(state.place)) decide(CANNOT_TELL);
  else change({ place: by < 0 ? Math.max(state.place - 1, 0) : undecidedFrom(state.place + 1) });
}

function relabel(name, label) {
  record(placesOf(name).map(at => [at, label]));
  change({});
}

function unsaved() {
  const saved = new Map(state.saved.decisions);
  return everyPlace.filter(at => saved.get(at) !== decisions.get(at)).length;
}

function save() {
  // A spreadsheet would run some text as a formula. train takes the quote off again.
  const cell = text => `"${(/^ *[=+\-@\t\r]/.test(text) ? "'" : "") + text.replaceAll('"', '""')}"`;
  const rows = [...decisions].map(([at, label]) => {
    const { path, box, digest } = pictures[at], action = label === DISCARDED ? "discard" : "keep";
    return [path, label ?? "", action, box, digest, ...isAudit ? [`${at + 1}`] : []].map(cell).join();
  });
  const header = `path,label,action,box,digest${isAudit ? ",audit" : ""}`;
  const file = new Blob(["\ufeff", [header, ...rows, ""].join("\r\n")], { type: "text/csv" });
  // A name that is taken would get another from the browser, and the command would read an old file.
  const time = Math.max(Date.now() - 60_000 * new Date().getTimezoneOffset(), (state.saved.time ?? 0) + 1000);
  const stamp = new Date(time).toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  const name = `${isAudit ? "audit" : "corrections"}-${stamp}.csv`;
  make("a", { href: URL.createObjectURL(file), download: name }).click();
  change({ saved: { name, time, number: (state.saved.number ?? 0) + 1, decisions: [...decisions] } });
  $("#next").scrollIntoView({ block: "nearest" });
}

// Each file needs a run folder of its own, since the last command may have made one already.
function nextCommand() {
  const later = (state.saved.number ?? 1) - 1;
  return command.replace(/\d+(?= --(corrections|data)=$)/, number => +number + later) + state.saved.name;
}

// The views

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const fileName = at => pictures[at].path.split(/[\\/]/).pop();

function examplesOf(name) {
  const trained = examples.filter(([label]) => label === name).map(([, src]) => src);
  const sources = trained.length < 3 ? [...trained, ...placesOf(name).map(at => pictures[at].src)] : trained;
  return sources.slice(0, 3).map(src => make("img", { src, alt: "" }));
}

function draw() {
  takeStock();
  const isAtEnd = !state.inGrid && state.place >= pictures.length;
  const left = pictures.length - decisions.size, notSaved = unsaved();
  $("#count").textContent = `${decisions.size} of ${pictures.length} decided`;
  Object.assign($("progress"), { max: pictures.length, value: decisions.size });
  $("#last").textContent = lastInWords();
  $("#unsaved").textContent = notSaved ? `${notSaved} not saved` : state.saved.name ? "All saved" : "";
  $("#view").hidden = !piles.length;
  $("#view span").textContent = state.inGrid ? "One by one" : "Grid";
  $("#manage").hidden = !ownClasses().length;
  $("#aside").hidden = !(state.inGrid && setAside().length);
  $("#aside span").textContent = `Decide the ${setAside().length} unticked`;
  $("#one").hidden = state.inGrid || isAtEnd;
  $("#grid").hidden = !state.inGrid;
  $("#end").hidden = !isAtEnd;
  $("#skipped").hidden = !left;
  $("#skipped").textContent = `Go to the ${plural(left, "skipped picture")}`;
  const isSaved = state.saved.name && !notSaved;
  $("#next").hidden = !(isSaved || isAtEnd);
  $("#next p").textContent = isSaved ? "Now run this in the folder of your downloads:" : "Save, and the next command appears here.";
  Object.assign($("#next pre"), { hidden: !isSaved, textContent: nextCommand() });
  if (state.inGrid) drawGrid();
  else if (!isAtEnd) drawOne();
}

function lastInWords() {
  const turn = lastTurn(), made = turn.filter(([, label]) => label !== UNTICKED);
  if (!made.length) return turn.length ? `Last: ${plural(turn.length, "picture")} unticked` : "";
  const [[at, label]] = made, verdict = label === DISCARDED ? "discarded" : label || "undecided again";
  return `Last: ${verdict} (${made.length > 1 ? plural(made.length, "picture") : fileName(at)})`;
}

function drawOne() {
  const picture = pictures[state.place], label = decisions.get(state.place), own = ownClasses();
  const refused = isSetAside(state.place) ? state.refused[state.place] : undefined;
  $("#reason").textContent = `${state.place + 1}. ${refused ? `You unticked it: it is no ${refused}` : picture.reason}`;
  $("#photo").src = picture.src;
  $("#path").textContent = $("#path").title = picture.path;
  $("#decided").className = label === undefined ? "" : "made";
  $("#decided").textContent =
    label === undefined ? "Which is it? Enter takes the first."
      : `${label === DISCARDED ? "You discarded it" : label === CANNOT_TELL ? "You could not tell" : `You chose ${label}`}. Enter keeps that.`;
  offered = new Map([
    ...picture.choices.filter(([name]) => name !== refused).map((choice, i) => [i + 1, choice]),
    ...own.filter(name => name !== refused).map(name => [FIRST_OWN_KEY + state.own.indexOf(name), [name, "new class"]]),
  ]);
  $("#choices").replaceChildren(...[...offered].map(([number, [name, note]]) => make(
    "button",
    { className: name === label ? "marked" : "", onclick: () => decide(name) },
    make("kbd", { hidden: number > 9 }, number),
    make("span", {}, make("b", {}, name), make("small", {}, note)),
    ...examplesOf(name),
  )));
  $("#choices").scrollTop = 0;  // Enter takes the first, so that must be in sight.
}

// What has been unticked is left for the view of one picture.
function waitingByPile() {
  const latest = new Map(state.steps);
  const waiting = everyPlace.filter(at => !decisions.has(at) && latest.get(at) !== UNTICKED);
  return Map.groupBy(waiting, at => pictures[at].pile);
}

function drawGrid() {
  const waiting = waitingByPile(), pile = piles[state.pile];
  const titleOf = each => `${isCluster(each) ? `Cluster ${each + 1}` : each}: ${waiting.get(each)?.length ?? 0} left`;
  $("#piles").replaceChildren(...piles.map((each, i) => make("option", { selected: i === state.pile }, titleOf(each))));
  $("#examples").replaceChildren(...examplesOf(pile));
  tiles = (waiting.get(pile) ?? []).sort((a, b) => pictures[a].distance - pictures[b].distance).slice(0, TILES);
  $("#tiles").replaceChildren(...tiles.map(at => make(
    "div", { title: pictures[at].path },
    make("label", {}, make("input", { type: "checkbox", checked: isTicked(at) }), make("img", { src: pictures[at].src, alt: fileName(at) })),
    make("button", { ariaLabel: "Look closer", onclick: () => zoom(at) }, "+"),
  )));
  if (!tiles.length) $("#tiles").append(make("p", {}, describeEmptyGrid(waiting)));
  drawAccept();
  trimGrid();
}

function describeEmptyGrid(waiting) {
  if (piles.some(pile => waiting.has(pile))) return "None is left here. The arrows lead to the other classes.";
  const left = pictures.length - decisions.size;
  return `The grid is finished. ${left ? `Decide the other ${plural(left, "picture")} one by one, or save.` : "Save your work."}`;
}

// What would need scrolling to would be accepted unseen.
function trimGrid() {
  const isCut = tile => tile.getBoundingClientRect().bottom > $("#tiles").getBoundingClientRect().bottom + 1;
  while (tiles.length > 1 && isCut($("#tiles").lastChild)) {
    $("#tiles").lastChild.remove();
    tiles.pop();
  }
  drawAccept();
}

function drawAccept() {
  const ticked = document.querySelectorAll("#tiles :checked").length, pile = piles[state.pile];
  $("#grid > nav").hidden = !tiles.length;
  $("#accept").textContent = isCluster(pile) ? `Name these ${ticked}` : `Accept ${ticked} as ${pile}`;
}

function tickAll() {
  const ticks = [...document.querySelectorAll("#tiles input")], checked = !ticks.every(tick => tick.checked);
  ticks.forEach(tick => tick.checked = checked);
  noteTicks();
}

function noteTicks() {
  const ticks = document.querySelectorAll("#tiles input");
  state.unticked = [...state.unticked.filter(at => !tiles.includes(at)), ...tiles.filter((_, i) => !ticks[i].checked)];
  drawAccept();
  store();
}

// The dialogs

// The browser gives the focus back to a button, where it would take the next Enter.
function closeDialog() {
  $("dialog[open]")?.close();
  document.activeElement?.blur();
}

function zoom(at) {
  const { src, original } = pictures[at], shown = $("#zoom img");
  Object.assign(shown, { src, className: "" });
  $("#zoom").showModal();
  // The photo itself is sharper, where it is on this machine and the browser reads its format.
  if (original && location.protocol === "file:") {
    make("img", { src: original, onload: () => shown.src === src && (shown.src = original) });
  }
}

function manage() {
  $("#own div").replaceChildren(...ownClasses().map(name => make(
    "nav", {},
    make("span", {}, `${name} (${placesOf(name).length})`),
    make("button", { onclick: () => ask(`Another name for ${name}`, true, label => relabel(name, label), name) }, "Rename"),
    make("button", { onclick: () => (closeDialog(), relabel(name, WITHDRAWN)) }, "Remove"),
  )));
  if (ownClasses().length) $("#own").showModal();
}

// As train compares labels, and more loosely for a search.
const spelt = text => text.toLowerCase().replace(/(?<=[\p{L}\p{N}])[\s_-]+(?=[\p{L}\p{N}])/gu, " ");
const folded = text => text.normalize("NFD").replace(/[\p{M}\s_-]/gu, "").toLowerCase();

function ask(question, mayBeNew, then, renamed) {
  closeDialog();
  asking = { mayBeNew, then, renamed };
  $("#question").textContent = question;
  $("#asking input").value = "";
  search();
  $("#asking").showModal();
  $("#matches").scrollTop = 0;
}

function askForLabel(question, mayBeNew) {
  if (state.inGrid ? tiles.length : state.place < pictures.length) ask(question, mayBeNew, decide);
}

function search() {
  const typed = $("#asking input").value.normalize("NFC").trim().replace(/\s+/g, " ");
  // A class that is being renamed is no match, or it could not get other capitals.
  const all = [...ownClasses(), ...classes].filter(name => name !== asking.renamed);
  const same = all.filter(name => spelt(name) === spelt(typed));
  const found = new Set([...same, ...all.filter(name => folded(name).includes(folded(typed)))]);
  const fresh = asking.mayBeNew && typed && !same.length ? [typed] : [];
  // A cluster is likelier to be of a class that is listed.
  const isNewFirst = asking.mayBeNew !== "last";
  asking.matches = [...isNewFirst ? fresh : [], ...[...found].slice(0, MATCHES), ...isNewFirst ? [] : fresh];
  $("#found").textContent = `${found.size} of ${all.length} classes${found.size > MATCHES ? `. The first ${MATCHES} are listed: type more.` : ""}`;
  mark(folded(typed) ? 0 : -1);
}

function mark(next) {
  asking.marked = Math.min(next, asking.matches.length - 1);
  $("#matches").replaceChildren(...asking.matches.map((name, i) => make(
    "button",
    { className: i === asking.marked ? "marked" : "", tabIndex: -1, onclick: () => take(name) },
    name, known.has(name) || state.own.includes(name) ? "" : make("small", {}, "new class"),
  )));
  $("#matches .marked")?.scrollIntoView({ block: "nearest" });
}

function take(name) {
  if (name === undefined) return;
  closeDialog();
  asking.then(name);
}

// Keys and clicks

function accept() {
  const pile = piles[state.pile];
  if (!state.inGrid && decisions.has(state.place)) move(1);
  else if (!state.inGrid) decide(offered.get(1)?.[0]);
  else if (isCluster(pile)) askForLabel("Their class, or a new one's name", "last");
  else decide(pile);
}

const actions = new Map(Object.entries({
  enter: accept,
  a: tickAll,
  c: () => askForLabel("Part of the class's name", false),
  n: () => askForLabel("The new class's name", true),
  d: () => decide(DISCARDED),
  g: () => piles.length && change({ inGrid: !state.inGrid, place: undecidedFrom(0) }),
  k: () => change({ place: undecidedFrom(0) }),
  m: manage,
  s: save,
  t: () => setAside().length && change({ inGrid: false, place: setAside()[0] }),
  u: undo,
  z: () => $("#one").hidden || zoom(state.place),
  arrowleft: () => move(-1),
  arrowright: () => move(1),
}));
for (let n = 1; n <= 9; n++) actions.set(`${n}`, () => state.inGrid || decide(offered.get(n)?.[0]));
const inDialogs = {
  asking: new Map(Object.entries({
    enter: () => take(asking.matches[asking.marked]),
    arrowdown: () => mark(asking.marked + 1),
    arrowup: () => mark(Math.max(asking.marked - 1, 0)),
  })),
  zoom: new Map([["z", closeDialog]]),
  own: new Map(),
};

function onKey(event) {
  const pressed = event.key.toLowerCase(), dialog = $("dialog[open]");
  const name = event.ctrlKey || event.metaKey ? { z: "u", s: "s" }[pressed] : pressed;
  const action = (dialog ? inDialogs[dialog.id] : actions).get(name);
  const isOnControl = event.target.closest?.(pressed === "enter" ? "button, select" : "select");
  if (!action || isOnControl || event.altKey || event.isComposing) return;
  event.preventDefault();
  if (isTooSoon(name, event)) return;
  const stepsBefore = state.steps.length;
  action();
  lastKey = state.steps.length > stepsBefore ? { name, time: event.timeStamp } : {};
}

// A key that is held down, or struck twice, must not label pictures unseen.
function isTooSoon(name, event) {
  if (event.repeat) return !name.startsWith("arrow");
  if (name !== lastKey.name) return false;
  const waited = event.timeStamp - lastKey.time;
  return state.inGrid ? waited < TO_SEE_A_GRID : name === "enter" && waited < TO_SEE_ONE;
}

// The second click of a double click would land on a picture that nobody has seen.
function onRepeatedClick(event) {
  const isHarmless = event.target.closest("[data-key^=arrow], [data-key=u], input");
  if (event.detail < 2 || isHarmless) return;
  event.stopPropagation();
  event.preventDefault();
  event.target.closest("button")?.blur();
}

function onClick(event) {
  const button = event.target.closest("button");
  if (event.detail) button?.blur();  // Or Enter would press it again.
  if (button && "closes" in button.dataset) closeDialog();
  actions.get(button?.dataset.key)?.();
}

function onZoomClick({ target, offsetX, offsetY }) {
  if (target.classList.toggle("large")) $("#zoom").scrollTo(2 * offsetX, 2 * offsetY);
}

// Before its first frame, a busy Chromium may give a local file an empty storage that keeps nothing.
requestAnimationFrame(() => {
  load();
  addEventListener("storage", load);  // The same page in another tab.
  addEventListener("resize", () => state.inGrid && !$("dialog[open]") && trimGrid());
  addEventListener("keydown", onKey);
  addEventListener("click", onRepeatedClick, true);
  addEventListener("click", onClick);
  addEventListener("cancel", event => (event.preventDefault(), closeDialog()), true);
  $("#asking input").oninput = search;
  $("#photo").onclick = actions.get("z");
  $("#zoom img").onclick = onZoomClick;
  $("#tiles").onchange = noteTicks;
  $("#piles").onchange = ({ target }) => (change({ pile: target.selectedIndex }), target.blur());
});

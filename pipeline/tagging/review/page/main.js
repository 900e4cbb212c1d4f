// What each key and click does.

import * as work from "./actions.js";
import * as dialogs from "./dialogs.js";
import { $, CLASSES, NO, NONE, YES, counted, toast } from "./dom.js";
import { canGoBack, visit } from "./history.js";
import { draw, isTab, tabs } from "./render.js";
import { isCurrent, queues } from "./sidebar.js";
import {
  answerOf,
  call,
  classNames,
  column,
  homeView,
  isOnTag,
  nameInView,
  state,
  tagNames,
  targets,
  viewOf,
} from "./state.js";

const grid = $("#grid");
const viewer = $("#viewer");
const POLL_MS = 1000;
const SHORTEST_LOOK_MS = 300; // between two presses of Enter in the larger view
const DOUBLE_CLICK_MS = 500;
const ONCE = ["label", "suggested", "answer", "accept"];
let [lastConfirmed, lastClick] = [0, {}];

function open(view) {
  viewer.close();
  state.isLoading = true;
  work.inTurn(async () => {
    await visit(view);
    $("#names [aria-current=true]")?.scrollIntoView({ block: "nearest" });
  });
}

function chosen() {
  const cards = viewer.open ? [state.cards[state.cursor]] : targets();
  if (!cards.length) toast("Select some images first: click them, or use the arrow keys.");
  return cards;
}

function save(cards, labelOf, inColumn) {
  work.note(cards, labelOf, inColumn);
  work.inTurn(work.save);
}

/** Label `cards`, and move on. The larger view stays for a label in another column. */
function give(cards, labelOf, inColumn = column()) {
  if (!cards.length) return;
  if (!viewer.open) work.moveOn();
  else if (inColumn === column()) step(1);
  save(cards, labelOf, inColumn);
}

/** Select from the range's anchor to `place`. If no range has begun, one begins at `from`. */
function selectRange(from, place) {
  state.range ??= { anchor: from, base: [...state.selected] };
  const [first, last] = [state.range.anchor, place].sort((a, b) => a - b);
  state.selected = new Set(state.range.base);
  for (let each = first; each <= last; each++) state.selected.add(each);
}

function toggle(place) {
  if (!state.selected.delete(place)) state.selected.add(place);
  state.range = null;
}

function step(distance, isExtending = false) {
  const from = state.cursor < 0 ? state.resume : state.cursor;
  const place = state.cursor < 0 && !isExtending ? from : from + distance;
  if (!state.cards[place]) return;
  if (isExtending) selectRange(from, place);
  else state.range = null;
  state.cursor = place;
  $(`#card-${place}`).scrollIntoView({ block: "nearest" });
}

function enlarge(place) {
  if (!state.cards[place]) return;
  state.cursor = place;
  dialogs.showViewer();
}

const everyName = () => [...(classNames().length ? [...classNames(), NONE] : []), ...tagNames()];

function cycleViews(distance) {
  const views = [...queues().map((each) => each.view), ...everyName().map(viewOf)];
  open(views.at((views.findIndex(isCurrent) + distance) % views.length));
}

/** An action on the class or tag whose grid is shown. It gets the name, and its labels in words. */
const onName = (action) => () => {
  const name = nameInView();
  if (!name) return toast("Open a class or a tag first.");
  const { classes, tags } = state.status;
  const rows = isOnTag()
    ? tags.find((t) => t.name === name).counts
    : classes.filter((c) => c.name === name);
  action(
    name,
    counted(
      rows.reduce((sum, each) => sum + each.labelled, 0),
      "label",
    ),
  );
};

/** Ask for a new tag. In a search, the selected images and the source image are its first yeses. */
function addTag() {
  const { kind, name, like } = state.view;
  const cards = state.selected.size ? targets() : [];
  if (kind === "like") cards.push({ id: like, labels: {} });
  dialogs.askName("Add a tag", "Add", kind === "text" ? name : "", async (typed) => {
    const tag = await work.changeName("add tag", typed);
    if (kind === "like" || kind === "text") save(cards, () => YES, tag);
    open({ kind: "class", column: tag, name: YES, order: "surest" });
  });
}

// These act on the images in view, and so wait while a page is being turned.
const ON_IMAGES = {
  step,
  label: (name) => give(chosen(), () => name),
  answer: ({ place, column: inColumn, label }) => save([state.cards[place]], () => label, inColumn),
  suggested: () =>
    give(
      chosen().filter((card) => card.guess),
      (card) => card.guess,
    ),
  confirm() {
    if (!viewer.open) return work.confirm();
    const isRepeated = Date.now() - lastConfirmed < SHORTEST_LOOK_MS;
    lastConfirmed = Date.now();
    if (isRepeated || (state.isHushed && state.asking) || !$(".stage img")?.complete) return;
    give(chosen().filter(answerOf), answerOf);
  },
  pick() {
    const cards = chosen();
    if (!cards.length) return;
    const choose = (name) => give(cards, () => name, CLASSES);
    const create = async (name) => choose(await work.changeName("add", name));
    const names = classNames().length ? [...classNames(), NONE] : [];
    dialogs.pickName(`Move ${counted(cards.length, "image")} to`, "class", names, choose, create);
  },
  tag() {
    if (!viewer.open && !targets().length) return addTag();
    const cards = chosen();
    const choose = (name) => give(cards, () => YES, name);
    const create = async (name) => choose(await work.changeName("add tag", name));
    dialogs.pickName(`Tag ${counted(cards.length, "image")} as`, "tag", tagNames(), choose, create);
  },
  toggle() {
    if (state.cursor < 0) step(0);
    if (state.cursor >= 0) toggle(state.cursor);
  },
  all() {
    state.selected = new Set(state.selected.size < state.cards.length ? state.cards.keys() : []);
    state.range = null;
  },
  clear: () => Object.assign(state, { selected: new Set(), cursor: -1, range: null }),
  enlarge: () =>
    viewer.open ? viewer.close() : enlarge(state.cursor < 0 ? state.resume : state.cursor),
  like: () =>
    chosen()
      .slice(0, 1)
      .forEach((card) => open({ kind: "like", like: card.id })),
  skip: () => !$("#skip").disabled && work.inTurn(work.nextPage),
  back: () => work.inTurn(work.previousPage),
};

const report = (failure) => toast(failure.message);
const ACTIONS = {
  ...ON_IMAGES,
  open,
  openName: (name) => open(viewOf(name)),
  home: () => open(homeView()),
  leave: () => (canGoBack() ? history.back() : open(homeView())),
  cycleViews,
  undo: () => work.inTurn(work.undo),
  retry: () => work.inTurn(work.save),
  discard: () => work.inTurn(work.discard),
  learn: () => work.inTurn(() => call("learn").then(work.refresh, report)),
  search: () => $("#phrase").select(),
  spotCheck: () =>
    open({
      kind: "check",
      column: isOnTag() || !classNames().length ? (state.view.column ?? tagNames()[0]) : undefined,
    }),
  order() {
    const views = tabs().map(([, view]) => view);
    if (views.length) open(views[(views.findIndex(isTab) + 1) % views.length]);
  },
  goTo: () => dialogs.pickName("Go to", "class or tag", everyName(), ACTIONS.openName),
  accept: ({ action, name }) => work.changeName(action, name).catch(report),
  addTag,
  addClass: () =>
    dialogs.askName("Add a class", "Add", "", async (name) => {
      open({ kind: "class", name: await work.changeName("add", name), order: "surest" });
    }),
  rename: onName((name) =>
    dialogs.askName(`Rename ${name}`, "Rename", name, (to) => work.changeName("rename", name, to)),
  ),
  merge: onName((name, labels) => {
    if (isOnTag()) return toast("Only classes can be merged.");
    const others = [...classNames().filter((each) => each !== name), NONE];
    dialogs.pickName(`Merge ${name} into`, "class", others, (into) => {
      const text = `This removes ${name}, and gives its ${labels} to ${into}.`;
      dialogs.askToConfirm(`Merge ${name} into ${into}?`, text, "Merge", async () => {
        open(viewOf(await work.changeName("merge", name, into)));
      });
    });
  }),
  remove: onName((name, labels) => {
    const text = `This removes the ${isOnTag() ? "tag" : "class"} and its ${labels}. No image is deleted.`;
    dialogs.askToConfirm(`Delete ${name}?`, text, "Delete", () => work.changeName("delete", name));
  }),
  finish: () => work.inTurn(dialogs.showFinish),
  unreadable: dialogs.showUnreadable,
  help: () => dialogs.showKeys(HELP),
};

const KEYS = {
  Enter: ["confirm"],
  " ": ["toggle"],
  a: ["all"],
  Escape: ["clear"],
  v: ["enlarge"],
  l: ["like"],
  b: ["leave"],
  k: ["tag"],
  m: ["pick"],
  y: ["suggested"],
  u: ["undo"],
  t: ["retry"],
  x: ["label", null],
  Backspace: ["label", null],
  Delete: ["label", null],
  n: ["skip"],
  p: ["back"],
  "[": ["cycleViews", -1],
  "]": ["cycleViews", 1],
  g: ["goTo"],
  o: ["order"],
  s: ["spotCheck"],
  "/": ["search"],
  f: ["finish"],
  "?": ["help"],
  e: ["unreadable"],
  c: ["addClass"],
  r: ["rename"],
  j: ["merge"],
  d: ["remove"],
};
const IN_VIEWER = [
  "step",
  "label",
  "suggested",
  "confirm",
  "pick",
  "tag",
  "enlarge",
  "like",
  "undo",
  "retry",
  "help",
];
const HELP = {
  Select: [
    ["← ↑ → ↓", "Move the cursor"],
    ["Space", "Select or deselect"],
    ["Shift →", "Select a range"],
    ["A", "Select all"],
    ["Esc", "Select nothing"],
    ["V", "Larger view"],
  ],
  Label: [
    ["Enter", "Confirm the page, or the selection"],
    ["1 … 9", "Move to one of the first classes"],
    ["M", "Move to any class, or a new one"],
    ["0", "Move to unknown"],
    ["1 0", "Yes or no, in a tag's grid"],
    ["K", "Give any tag, or a new one"],
    ["Y", "Take the model's suggestion"],
    ["X", "Remove the label"],
    ["U", "Undo"],
    ["T", "Try a failed save again"],
  ],
  Go: [
    ["N P", "Next or previous page"],
    ["[ ]", "Previous or next view"],
    ["B", "Back"],
    ["G", "A class or tag"],
    ["O", "Doubtful, surest or labelled"],
    ["S", "Spot check"],
    ["/", "Search by phrase"],
    ["L", "More like this"],
    ["E", "Unreadable files"],
    ["F", "Finish"],
  ],
  "Classes and tags": [
    ["C", "Add a class"],
    ["K", "Add a tag, with no image chosen"],
    ["R", "Rename"],
    ["J", "Merge"],
    ["D", "Delete"],
  ],
};

function perform(name, ...values) {
  if (!state.status || (state.isLoading && name in ON_IMAGES)) return;
  if (name !== "confirm") state.asking = "";
  ACTIONS[name](...values);
  draw();
}

/** The action and its arguments for a key, if it has one. */
function actionFor(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isAltGr = event.getModifierState("AltGraph");
  if ((event.ctrlKey || event.metaKey) && !isAltGr)
    return event.shiftKey ? undefined : { z: KEYS.u, a: KEYS.a }[key];
  // Alt-1 switches tabs, and so on. With a symbol it is the Option key that types it on a Mac.
  if (event.altKey && /^\w/.test(key)) return;
  const columns = viewer.open ? 1 : getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const distance = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  if (distance) return ["step", distance, event.shiftKey && !viewer.open];
  const labels = isOnTag()
    ? { 1: YES, y: YES, 0: NO }
    : { ...[classNames().length > 0 && NONE, ...classNames().slice(0, 9)] };
  return labels[key] ? ["label", labels[key]] : KEYS[key];
}

document.addEventListener("keydown", (event) => {
  // A dialog that has just closed may still hold the focus.
  const focused = event.target.closest("dialog:not([open])") ? document.body : event.target;
  const isButtonsKey = focused.matches("button") && ["Enter", " "].includes(event.key);
  if (focused.matches("#phrase") && event.key === "Escape") focused.blur();
  if ($("#sheet").open || focused.matches("input") || isButtonsKey) return;
  const [name, ...values] = actionFor(event) ?? [];
  if (!name || (viewer.open && !IN_VIEWER.includes(name))) return;
  event.preventDefault();
  if (name === "step" && !viewer.open) grid.focus({ preventScroll: true });
  if (!event.repeat || name === "step") perform(name, ...values); // a key held down decides once
});

document.addEventListener("click", (event) => {
  const control = event.target.closest("[data-do]");
  if (!control) return;
  // Otherwise the next Enter would press this button again, and not confirm the page.
  control.blur();
  (viewer.open ? viewer : grid).focus({ preventScroll: true });
  // The second click of a double click would label the next image, or undo the first.
  const isDouble =
    event.detail > 0 &&
    event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS &&
    Math.hypot(event.x - lastClick.x, event.y - lastClick.y) < 5;
  const isRepeated = (isDouble || event.detail > 1) && ONCE.includes(control.dataset.do);
  lastClick = event;
  if (!isRepeated) perform(control.dataset.do, JSON.parse(control.dataset.value ?? "null"));
});

grid.addEventListener("click", (event) => {
  const place = Number(event.target.closest(".card")?.dataset.place ?? -1);
  const isFromDialog = event.detail > 1 && state.asking; // whose first click closed it
  if (place < 0 || isFromDialog || event.target.closest("[data-do]")) return;
  const from = state.cursor >= 0 ? state.cursor : state.selected.size ? state.resume : place;
  Object.assign(state, { cursor: -1, resume: place, asking: "" });
  if (event.target.closest(".zoom")) enlarge(place);
  else if (event.shiftKey) selectRange(from, place);
  else toggle(place);
  if (event.detail === 2 && !event.shiftKey && !viewer.open) enlarge(place);
  draw();
});

$("#search").addEventListener("submit", (event) => {
  event.preventDefault();
  const name = $("#phrase").value.trim();
  $("#phrase").blur();
  if (name) open({ kind: "text", name });
});

window.addEventListener(
  "beforeunload",
  (event) => state.unsaved.size > 0 && event.preventDefault(),
);

/** A page with images never changes by itself. An empty one is asked for again. */
async function poll() {
  await work.inTurn(async () => {
    await work.refresh();
    await work.reconnect();
    const mayHaveMore = state.isWaiting || state.statusOfPage !== JSON.stringify(state.status);
    if (!state.cards.length && !state.lost && mayHaveMore)
      await work.loadPage(state.view, state.earlier, true);
  });
  setTimeout(poll, state.isWaiting ? POLL_MS / 4 : POLL_MS);
}

await work.inTurn(work.refresh);
if (state.status) work.arrive();
await work.inTurn(() => work.loadPage(history.state?.view ?? homeView(), []));
poll();

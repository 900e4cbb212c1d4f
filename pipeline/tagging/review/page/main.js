// What each key and click does.

import * as work from "./actions.js";
import * as dialogs from "./dialogs.js";
import { $, NONE, counted, toast } from "./dom.js";
import { ORDERS, draw } from "./render.js";
import { QUEUES, isCurrent } from "./sidebar.js";
import { classNames, state, tagOf, targets } from "./state.js";

const grid = $("#grid");
const viewer = $("#viewer");
const POLL_MS = 1000;

function open(view) {
  viewer.close();
  state.isLoading = true;
  if (view.kind !== "text") $("#phrase").value = "";
  return work.inTurn(async () => {
    await work.loadPage(view, []);
    $("#classes [aria-current=true]")?.scrollIntoView({ block: "nearest" });
  });
}

function chosen() {
  const cards = viewer.open ? [state.cards[state.cursor]] : targets();
  if (!cards.length) toast("Select some pictures first: click them, or use the arrow keys.");
  return cards;
}

/** Label `cards`. The cursor moves on from a picture that was labelled through it. */
function give(cards, labelOf) {
  if (!cards.length) return;
  if (viewer.open || !state.selected.size) step(1);
  if (!viewer.open) state.selected.clear();
  work.note(cards, labelOf);
  work.inTurn(work.save);
}

function selectRange(place) {
  const [first, last] = [state.anchor, place].sort((a, b) => a - b);
  for (let each = first; each <= last; each++) state.selected.add(each);
}

function toggle(place) {
  if (!state.selected.delete(place)) state.selected.add(place);
  state.anchor = place;
}

function step(distance, isExtending = false) {
  const place = state.cursor < 0 ? state.anchor : state.cursor + distance;
  if (!state.cards[place]) return;
  if (isExtending) selectRange(place);
  else state.anchor = place;
  state.cursor = place;
}

function enlarge(place) {
  if (!state.cards[place]) return;
  state.cursor = place;
  dialogs.showViewer();
}

function cycleViews(distance) {
  const views = [
    ...QUEUES.map((each) => each.view),
    ...classNames().map((name) => ({ kind: "class", name })),
  ];
  open(views.at((views.findIndex(isCurrent) + distance) % views.length));
}

/** An action on the class whose grid is shown. */
const onClass = (action) => () => {
  const { kind, name } = state.view;
  if (kind === "class" && name !== NONE) action(name);
  else toast("Open a class first.");
};

// These act on the pictures in view, and so wait while a page is being turned.
const ON_PICTURES = {
  step,
  label: (name) => give(chosen(), () => name),
  suggested: () =>
    give(
      chosen().filter((card) => card.guess),
      (card) => card.guess,
    ),
  confirm() {
    if (!viewer.open) return work.confirm();
    give(chosen().filter(tagOf), tagOf);
  },
  pick() {
    const cards = chosen();
    if (!cards.length) return;
    const choose = (name) => give(cards, () => name);
    const create = async (name) => choose(await work.changeClass("add", name));
    dialogs.pickClass(
      `Move ${counted(cards.length, "picture")} to`,
      [...classNames(), NONE],
      choose,
      create,
    );
  },
  toggle() {
    if (state.cursor < 0) step(0);
    if (state.cursor >= 0) toggle(state.cursor);
  },
  all: () =>
    (state.selected = new Set(state.selected.size < state.cards.length ? state.cards.keys() : [])),
  clear: () => Object.assign(state, { selected: new Set(), cursor: -1 }),
  enlarge: () =>
    viewer.open ? viewer.close() : enlarge(state.cursor < 0 ? state.anchor : state.cursor),
  like: () =>
    chosen()
      .slice(0, 1)
      .forEach((card) => open({ kind: "like", like: card.id })),
  skip: () => !$("#skip").disabled && work.inTurn(work.nextPage),
  back: () => work.inTurn(work.previousPage),
};

const ACTIONS = {
  ...ON_PICTURES,
  open,
  cycleViews,
  undo: () => work.inTurn(work.undo),
  retry: () => work.inTurn(work.save),
  discard: () => work.inTurn(work.discard),
  search: () => $("#phrase").select(),
  spotCheck: () => open({ kind: "check" }),
  order() {
    const [orders, { kind, name, order = "doubtful" }] = [Object.keys(ORDERS), state.view];
    if (kind === "class")
      open({ kind, name, order: orders[(orders.indexOf(order) + 1) % orders.length] });
  },
  goToClass: () =>
    dialogs.pickClass("Go to", [...classNames(), NONE], (name) => {
      open({ kind: "class", name }); // not awaited, so that the next key reaches the page
    }),
  addClass: () =>
    dialogs.askName("Add a class", "Add", "", async (name) => {
      open({ kind: "class", name: await work.changeClass("add", name), order: "surest" });
    }),
  renameClass: onClass((name) =>
    dialogs.askName(`Rename ${name}`, "Rename", name, async (to) => {
      open({ ...state.view, name: await work.changeClass("rename", name, to) });
    }),
  ),
  mergeClass: onClass((name) => {
    const others = [...classNames().filter((each) => each !== name), NONE];
    dialogs.pickClass(`Merge ${name} into`, others, async (into) => {
      open({ kind: "class", name: await work.changeClass("merge", name, into) });
    });
  }),
  deleteClass: onClass((name) => {
    const { labelled } = state.status.classes.find((each) => each.name === name);
    const text = `This removes the class and its ${counted(labelled, "label")}. No photo is deleted.`;
    dialogs.askToConfirm(`Delete ${name}?`, text, "Delete", async () => {
      await work.changeClass("delete", name);
      open({ kind: "next" });
    });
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
  0: ["label", NONE],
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
  g: ["goToClass"],
  o: ["order"],
  s: ["spotCheck"],
  "/": ["search"],
  f: ["finish"],
  "?": ["help"],
  e: ["unreadable"],
  c: ["addClass"],
  r: ["renameClass"],
  j: ["mergeClass"],
  d: ["deleteClass"],
};
const IN_VIEWER = [
  "step",
  "label",
  "suggested",
  "confirm",
  "pick",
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
    ["0", "None of these"],
    ["Y", "Take the model's suggestion"],
    ["X", "Remove the label"],
    ["U", "Undo"],
    ["T", "Try a failed save again"],
  ],
  Go: [
    ["N P", "Next or previous page"],
    ["[ ]", "Previous or next view"],
    ["G", "A class"],
    ["O", "Doubtful, surest or labelled"],
    ["S", "Spot check"],
    ["/", "Search by phrase"],
    ["L", "More like this"],
    ["E", "Unreadable files"],
    ["F", "Finish"],
  ],
  Classes: [
    ["C", "Add"],
    ["R", "Rename"],
    ["J", "Merge"],
    ["D", "Delete"],
  ],
};

function perform(name, ...values) {
  if (!state.status || (state.isLoading && name in ON_PICTURES)) return;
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
  const name = /^[1-9]$/.test(key) && classNames()[key - 1];
  return name ? ["label", name] : KEYS[key];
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
  if (name === "step" && !viewer.open) grid.focus();
  if (!event.repeat || name === "step") perform(name, ...values); // a key held down decides once
});

document.addEventListener("click", (event) => {
  const control = event.target.closest("[data-do]");
  if (!control) return;
  // Otherwise the next Enter would press this button again, and not confirm the page.
  control.blur();
  (viewer.open ? viewer : grid).focus();
  perform(control.dataset.do, JSON.parse(control.dataset.value ?? "null"));
});

grid.addEventListener("click", (event) => {
  const place = Number(event.target.closest(".card")?.dataset.place ?? -1);
  if (place < 0) return;
  state.cursor = -1;
  if (event.target.closest(".zoom")) enlarge(place);
  else if (event.shiftKey) selectRange(place);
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

window.addEventListener("beforeunload", (event) => state.unsaved.size && event.preventDefault());

/** A page with pictures never changes by itself. An empty one is asked for again. */
async function poll() {
  await work.inTurn(async () => {
    const before = JSON.stringify(state.status);
    await work.refresh();
    const mayHaveMore = state.isWaiting || before !== JSON.stringify(state.status);
    if (!state.cards.length && !state.lost && mayHaveMore)
      await work.loadPage(state.view, state.earlier, true);
  });
  setTimeout(poll, state.isWaiting ? POLL_MS / 4 : POLL_MS);
}

await work.inTurn(work.refresh);
const view = history.state ?? state.view;
if (view.kind === "text") $("#phrase").value = view.name;
await open(view);
poll();

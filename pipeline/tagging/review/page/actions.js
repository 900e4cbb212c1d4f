// Turning pages and saving decisions. These run one after another, in the order of the keys.

import { $, counted, toast } from "./dom.js";
import { draw, drawPage } from "./render.js";
import { call, confirmable, exists, setChanges, state } from "./state.js";

const DOUBLE_PRESS_MS = 500;
let queue = Promise.resolve();
let lastConfirmed = -Infinity;

/** Run `work` once all earlier work is done. */
export function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

/** Fetch the status and the labels of this page, which another tab may have changed. */
export async function refresh() {
  try {
    state.status = await call("status", { ids: state.cards.map((card) => card.id) });
    state.lost = "";
    setLabels(state.status.labels);
  } catch (failure) {
    state.lost = failure.message;
  }
  draw();
}

function setLabels(labels) {
  for (const card of state.cards) if (card.id in labels) card.label = labels[card.id];
}

function showCards(cards, left) {
  Object.assign(state, { cards, left, anchor: 0, selected: new Set() });
  state.cursor = Math.min(state.cursor, 0, cards.length - 1);
  drawPage();
  if (document.activeElement === document.body) $("#grid").focus();
}

/** Show the page of `view` that follows the pages `earlier`. `isQuiet` shows no sign of loading. */
export async function loadPage(view, earlier, isQuiet = false) {
  state.isLoading = !isQuiet;
  draw();
  const seen = earlier.flatMap((page) => page.cards.map((card) => card.id));
  const page = await call("page", { view: { ...view, seen } }).catch((failure) => ({ failure }));
  Object.assign(state, { view, earlier, isLoading: false, isWaiting: page.is_waiting });
  state.pageError = page.failure?.message ?? "";
  history.replaceState(view, "");
  showCards(page.cards ?? [], page.left ?? 0);
  if (!isQuiet) await refresh();
}

export const nextPage = () =>
  loadPage(state.view, [...state.earlier, { cards: state.cards, left: state.left }]);

export async function previousPage() {
  const page = state.earlier.pop();
  if (!page) return;
  showCards(page.cards, page.left);
  await refresh();
}

/** Note the label `labelOf(card)` for each of `cards`. It counts as unsaved until `save`. */
export function note(cards, labelOf) {
  for (const card of cards) {
    const was = state.unsaved.has(card.id) ? state.unsaved.get(card.id).was : card.label;
    state.unsaved.set(card.id, { id: card.id, label: labelOf(card), was });
  }
  draw();
}

/** Send the unsaved decisions, and return whether all of them were taken. */
export async function save() {
  const decisions = [...state.unsaved.values()];
  if (!decisions.length) return true;
  let answer;
  try {
    answer = await call("decide", { decisions, keep: state.view.kind === "wrong" });
  } catch (failure) {
    state.saveError = failure.message;
    draw();
    return false;
  }
  for (const sent of decisions) {
    const latest = state.unsaved.get(sent.id);
    if (latest === sent) state.unsaved.delete(sent.id);
    else if (latest) latest.was = answer.labels[sent.id]; // decided again meanwhile
  }
  state.saveError = "";
  setLabels(answer.labels);
  remember(answer.change, counted(decisions.length, "decision"));
  const { length } = answer.conflicts;
  if (length) toast(`Left as labelled elsewhere meanwhile: ${counted(length, "picture")}.`);
  await refresh();
  return !length;
}

export function discard() {
  state.unsaved.clear();
  state.saveError = "";
  draw();
}

/** Confirm the selected cards, or else the whole page, which is then turned. */
export function confirm() {
  const { cards, selected, view } = state;
  if (!cards.length) return;
  const isWholePage = !selected.size;
  if (isWholePage && [...$("#grid").querySelectorAll("img")].some((image) => !image.complete)) {
    return toast("The pictures are still loading.");
  }
  if (isWholePage && performance.now() - lastConfirmed < DOUBLE_PRESS_MS) return;
  if (isWholePage) lastConfirmed = performance.now();
  note(confirmable(), (card) => card.label ?? card.guess);
  selected.clear();
  state.isLoading = isWholePage; // so that a second Enter cannot confirm a page unseen
  return inTurn(async () => {
    const isSaved = (await save()) && !state.saveError;
    if (isSaved && isWholePage && state.view === view) await nextPage();
    state.isLoading = false;
    draw();
  });
}

function remember(change, text) {
  setChanges([...state.changes, { change, text, ids: state.cards.map((card) => card.id) }]);
}

export async function undo() {
  if (state.unsaved.size) return discard();
  const last = state.changes.at(-1);
  if (!last) return toast("There is nothing to undo.");
  try {
    await call("undo", { change: last.change });
  } catch (failure) {
    return toast(`Not undone. ${failure.message}`);
  }
  setChanges(state.changes.slice(0, -1));
  toast(`Undone: ${last.text}.`);
  await refresh();
  const isGone = (name) => name && !exists(name);
  if (state.view.kind === "class" && isGone(state.view.name)) return loadPage({ kind: "next" }, []);
  if (state.cards.some((card) => isGone(card.guess))) return loadPage(state.view, []);
  if (`${state.earlier.at(-1)?.cards.map((card) => card.id)}` === `${last.ids}`)
    await previousPage();
}

/** Change a class, and return its name afterwards. */
export function changeClass(action, name, to = "") {
  return inTurn(async () => {
    const answer = await call("classes", { action, name, to });
    const verbs = { add: "adding", rename: "renaming", merge: "merging", delete: "deleting" };
    remember(answer.change, `${verbs[action]} ${name}`);
    await refresh();
    return answer.name;
  });
}

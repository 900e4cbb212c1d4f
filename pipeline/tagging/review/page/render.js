// Drawing the state. Only `drawPage` replaces the pictures; all else changes in place.

import {
  $,
  NONE,
  button,
  counted,
  fill,
  h,
  icon,
  kbd,
  named,
  number,
  score,
  shown,
} from "./dom.js";
import { QUEUES, drawSide, drawSummary, isCurrent, keyOf } from "./sidebar.js";
import { classNames, confirmable, state, tagOf, targets } from "./state.js";

export const ORDERS = { doubtful: "Doubtful", surest: "Surest", labelled: "Labelled" };

export function draw() {
  drawAlerts();
  if (!state.status) return;
  drawSide();
  drawSummary();
  drawTitle();
  state.cards.forEach(drawCard);
  drawEmpty();
  drawActions();
  document.dispatchEvent(new Event("drawn"));
}

export function drawPage() {
  const elements = state.cards.map((card, place) => {
    const onerror = ({ target }) => {
      card.isGone = true;
      target.replaceWith(h("div.gone", {}, "Cannot be read"));
      draw();
    };
    // Cropping an upright picture or a panorama to the card would hide most of it.
    const onload = ({ target }) => {
      const aspect = target.naturalWidth / target.naturalHeight;
      target.classList.toggle("whole", aspect < 0.9 || aspect > 2);
    };
    return h(
      "div.card",
      {
        id: `card-${place}`,
        role: "option",
        "data-place": place,
        "data-id": card.id,
        title: card.path,
      },
      h("img", { src: `pictures/${card.id}/small`, alt: "", draggable: false, onload, onerror }),
      h("div.caption"),
      h("div.badges"),
      h("span.tick", {}, icon("done")),
      h("span.zoom", { title: "Larger view (V)" }, icon("zoom")),
    );
  });
  $("#grid").replaceChildren(...elements);
  draw();
}

function drawCard(card, place) {
  const element = $(`#card-${place}`);
  const unsaved = state.unsaved.get(card.id);
  const label = tagOf(card);
  const isLabelled = Boolean(card.label) && !unsaved;
  element.setAttribute("aria-selected", state.selected.has(place));
  element.classList.toggle("cursor", place === state.cursor);
  element.classList.toggle("labelled", isLabelled);
  element.classList.toggle("saving", Boolean(unsaved && !state.saveError));
  element.classList.toggle("failed", Boolean(unsaved && state.saveError));
  let note = card.guess && card.confidence !== null ? score(card.confidence) : "";
  if (card.by_burst) note = "as its burst";
  if (isLabelled) note = "";
  if (unsaved) note = state.saveError ? "Not saved" : "Saving";
  fill(
    element.querySelector(".caption"),
    isLabelled && icon("done"),
    label ? named(label) : h("span.name.none", {}, "No guess"),
    h("span.count", {}, note),
  );
  const isDisputed = state.view.kind === "wrong" && card.guess !== label;
  fill(
    element.querySelector(".badges"),
    isDisputed && h("span.badge.suggestion", {}, h("span.name", {}, `${shown(card.guess)}?`)),
    card.burst > 1 &&
      h(
        "span.badge",
        { title: `One of a burst of ${card.burst}` },
        icon("burst"),
        number(card.burst),
      ),
  );
}

function drawAlerts() {
  const alert = (text, ...buttons) => h("div", {}, h("span", {}, text), buttons);
  const restart = "Repeat the command if it has ended, and open the address that it prints.";
  fill(
    $("#alerts"),
    state.saveError &&
      alert(
        `${counted(state.unsaved.size, "decision")} not saved. ${state.saveError}`,
        button("button", "retry", null, {}, "Try again", kbd("T")),
        button("button", "discard", null, {}, "Discard", kbd("U")),
      ),
    state.lost && alert(`${state.lost} What was shown as saved is on disk. ${restart}`),
    !state.lost && state.status?.problems.map((problem) => alert(problem)),
  );
  const saved = $("#saved");
  saved.classList.toggle("bad", Boolean(state.saveError));
  if (state.unsaved.size) fill(saved, state.saveError ? "Not saved" : "Saving");
  else if (state.status?.revision)
    fill(
      saved,
      icon("done"),
      h("span.name", {}, "Saved", h("span.wide", {}, ` in ${state.status.file}`)),
    );
  else fill(saved);
  $("#undo").disabled = !state.changes.length;
}

function drawTitle() {
  const { kind, name, order = "doubtful" } = state.view;
  const queue = QUEUES.find((each) => isCurrent(each.view));
  const title = queue?.title ?? { class: name, text: `“${name}”`, like: "More like this" }[kind];
  const abouts = {
    next: "The most doubtful guesses. Move the wrong ones, then confirm the rest.",
    wrong: "Your other labels suggest another class for these.",
    check: "Tags drawn at random. Move every wrong one, then confirm the rest.",
    text: "The best matches first. Select those that you want to label.",
    like: "The most similar pictures first. Select those that you want to label.",
    doubtful: "Its most doubtful guesses first.",
    surest: "Its surest guesses first.",
    labelled: "Your labels, the latest first.",
  };
  const isRanked = kind !== "check" && kind !== "text" && kind !== "like";
  const page =
    isRanked && state.cards.length ? `${state.cards.length} of ${number(state.left)}. ` : "";
  document.title = `${title} · Review`;
  fill($("#title"), title);
  fill($("#about"), page + abouts[kind === "class" ? order : kind]);
  const tabs = Object.entries(ORDERS).map(([key, text]) =>
    button("button", "open", { kind, name, order: key }, { "aria-pressed": key === order }, text),
  );
  const edits = [
    ["renameClass", "Rename", "R"],
    ["mergeClass", "Merge", "J"],
    ["deleteClass", "Delete", "D"],
  ];
  fill(
    $("#tools"),
    kind === "class" && h("div.tabs", {}, tabs, kbd("O")),
    kind === "class" &&
      name !== NONE &&
      edits.map(([action, text, key]) => button("button.plain", action, null, {}, text, kbd(key))),
  );
}

function emptyState() {
  const { kind, order } = state.view;
  const { stage, ready, problems } = state.status;
  const go = (view, text) => button("button", "open", view, {}, text);
  const isArriving = stage === "checking" || stage === "computing";
  if (state.pageError)
    return [
      "wrong",
      "This view cannot be shown",
      state.pageError,
      go({ kind: "next" }, "Go to Up next"),
    ];
  if (state.isLoading) return ["busy", "Loading", ""];
  if (!classNames().length && kind !== "text") {
    const add = button("button.primary", "addClass", null, {}, "Add a class", kbd("C"));
    return [
      "next",
      "Start with a class",
      "Name what you are looking for in plain words, such as kitchen. The model guesses from the name, and then learns from your labels.",
      add,
    ];
  }
  if (problems.length && (state.isWaiting || !ready))
    return ["wrong", "There are no guesses", "The message above says why."];
  if (!ready && isArriving)
    return ["busy", "Reading the first pictures", "They appear here as soon as they are ready."];
  if (!ready)
    return [
      "wrong",
      "No picture could be read",
      "",
      button("button", "unreadable", null, {}, "See why"),
    ];
  if (state.isWaiting)
    return [
      "busy",
      "The model is catching up",
      "This takes a few seconds, and half a minute on first use.",
    ];
  if (state.earlier.length)
    return ["done", "That was the last page", "", go(state.view, "Start again")];
  if (kind === "wrong")
    return [
      "done",
      "No label looks wrong",
      "Each label is checked by a model that has not seen it.",
    ];
  if (order === "labelled")
    return ["next", "No labels here yet", "Confirm some guesses, or move pictures here."];
  if (isArriving)
    return ["busy", "Waiting for more pictures", "They appear here as soon as they are ready."];
  if (kind === "class")
    return [
      "done",
      "No guesses here",
      "You can also search for pictures, and move them here.",
      go({ ...state.view, order: "labelled" }, "See the labelled ones"),
    ];
  if (kind === "check")
    return ["done", "There is no tag to check", "No undecided picture is tagged with a class."];
  const doubts = state.status.likely_wrong;
  if (doubts)
    return [
      "done",
      "Every picture is decided",
      `${counted(doubts, "label")} may be wrong.`,
      go({ kind: "wrong" }, "Go to Likely wrong"),
    ];
  return [
    "done",
    "Every picture is decided",
    "",
    button("button.primary", "finish", null, {}, "Finish", kbd("F")),
  ];
}

function drawEmpty() {
  const isEmpty = !state.cards.length;
  $("#grid").hidden = isEmpty;
  $("#empty").hidden = !isEmpty;
  $("#grid").setAttribute("aria-busy", state.isLoading);
  $("#grid").setAttribute("aria-activedescendant", state.cursor < 0 ? "" : `card-${state.cursor}`);
  if (isEmpty) {
    const [symbol, title, text, action] = emptyState();
    fill($("#empty"), icon(symbol), h("h2", {}, title), text && h("p", {}, text), action);
  }
}

function drawActions() {
  const chosen = targets();
  const isWrongView = state.view.kind === "wrong";
  const move = (action, value, key, text) =>
    button("button", action, value, { disabled: !chosen.length }, kbd(key), text);
  $("#actions").hidden = !state.cards.length && !state.earlier.length;
  $("#target").classList.toggle("some", chosen.length > 0);
  fill($("#target"), chosen.length ? `Move ${chosen.length} to` : "Move to");
  fill(
    $("#chips"),
    classNames()
      .slice(0, 9)
      .map((name, place) => move("label", name, keyOf(place), named(name))),
  );
  fill(
    $("#moves"),
    isWrongView && move("suggested", null, "Y", "Suggestion"),
    move("label", NONE, "0", "None"),
    move("pick", null, "M", "Other…"),
  );
  const count = confirmable().length;
  let text = `${isWrongView ? "Keep" : "Confirm"} ${count}${state.selected.size ? " selected" : ""}`;
  if (!count && !state.selected.size) text = "Next page";
  fill($("#confirm"), text, kbd("Enter"));
  $("#confirm").disabled = !state.cards.length || (!count && state.selected.size > 0);
  $("#back").disabled = !state.earlier.length;
  $("#skip").disabled = !state.cards.length || state.view.kind === "check";
}

// Drawing the list of views, classes and tags, the progress and the measured precision.

import { $, NONE, button, counted, fill, h, icon, kbd, named, number, percent } from "./dom.js";
import { classNames, column, isOnTag, state, viewOf } from "./state.js";

const QUEUES = [
  { view: { kind: "next" }, icon: "next", title: "Up next" },
  { view: { kind: "wrong" }, icon: "wrong", title: "Likely wrong" },
  { view: { kind: "check" }, icon: "check", title: "Spot check" },
  { view: { kind: "names" }, icon: "names", title: "Suggested names" },
];
/** All but the last are about the classes. */
export const queues = () => (classNames().length ? QUEUES : QUEUES.slice(-1));

export function isCurrent(view) {
  if (view.column || isOnTag()) return view.column === state.view.column;
  return view.kind === state.view.kind && view.name === state.view.name;
}

export const keyOf = (place) => (place < 9 ? `${place + 1}` : "");
const total = (rows, field) => rows.reduce((sum, each) => sum + each[field], 0);

export function drawSide() {
  const { classes, tags, likely_wrong } = state.status;
  const counts = ({ labelled, guessed }) =>
    h(
      "span.count",
      { title: `${number(labelled)} labelled, ${number(guessed)} guessed` },
      labelled > 0 && [h("b", {}, number(labelled)), " + "],
      number(guessed),
    );
  const link = (action, value, view, ...children) =>
    button("button", action, value, { "aria-current": isCurrent(view) }, ...children);
  const notes = {
    next: h("span.count", {}, number(total(classes, "guessed"))),
    wrong: h("span.count", {}, number(likely_wrong)),
  };
  fill(
    $("#queues"),
    queues().map(({ view, icon: symbol, title }) =>
      link("open", view, view, icon(symbol), h("span.name", {}, title), notes[view.kind]),
    ),
  );
  const row = (name, mark, count) =>
    link("openName", name, viewOf(name), mark, named(name), counts(count));
  fill(
    $("#classes"),
    classNames().length > 0 &&
      classes.map((each, n) => row(each.name, kbd(each.name === NONE ? "0" : keyOf(n)), each)),
  );
  fill(
    $("#tags"),
    tags.map((each) => row(each.name, icon("tag"), each.counts[0])),
  );
}

function duration(seconds) {
  if (seconds < 90) return "a minute";
  return seconds < 5400
    ? `${Math.round(seconds / 60)} minutes`
    : `${Math.round(seconds / 3600)} hours`;
}

export function drawSummary() {
  const { stage, pictures, checked, ready, unreadable, seconds_left, is_learning, held_back } =
    state.status;
  const tag = state.status.tags.find((each) => each.name === column());
  const [{ precision }, rows] = [tag ?? state.status, tag?.counts ?? state.status.classes];
  const [title, bar, note] = $("#progress").children;
  $("#progress").hidden = stage === "done";
  const titles = {
    checking: `Checking files: ${percent(checked / pictures)}`,
    computing: "Computing features",
    grouping: "Finding bursts",
  };
  const left =
    stage === "computing" && seconds_left ? `, about ${duration(seconds_left)} left` : "";
  fill(title, titles[stage]);
  bar.value = (ready + unreadable) / pictures;
  fill(note, `${number(ready)} of ${number(pictures)} ready${left}`);

  $("#precision").hidden = $("#totals").hidden = rows.length < 2;
  $("#precision").classList.toggle("old", !precision?.is_current);
  if (precision) {
    const [low, high] = [Math.floor(precision.interval[0]), Math.ceil(precision.interval[1])];
    fill(
      $("#precision"),
      h(
        "span.name",
        {},
        h("b", {}, percent(precision.right / precision.total)),
        precision.is_current ? " precision" : " precision (old)",
      ),
      h("small", {}, `${precision.right} of ${precision.total} random guesses right`),
      h("small", {}, `95% interval: ${low} to ${high}%`),
      !precision.is_current && h("small", {}, "From before your last changes"),
    );
  } else {
    fill(
      $("#precision"),
      h("span", {}, "Precision not measured"),
      h("small", {}, "A spot check measures it ", kbd("S")),
    );
  }
  fill(
    $("#totals"),
    h(
      "small",
      {},
      h("b", {}, `${number(total(rows, "labelled"))} labelled`),
      ` + ${number(total(rows, "guessed"))} guessed`,
    ),
    held_back > 0
      ? button(
          "button.plain.link",
          "learn",
          null,
          { title: "The model stays as it was measured, until you label something else." },
          "Learn from the spot check",
        )
      : h("small", {}, is_learning ? "The model is learning…" : "The model is up to date"),
  );
  $("#unreadable").hidden = !unreadable;
  fill($("#unreadable"), `${counted(unreadable, "file")} cannot be read`);
}

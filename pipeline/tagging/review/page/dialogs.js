// The dialogs: choosing and naming a class, the larger view, finishing, and the keys.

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
import { call, state } from "./state.js";

const sheet = $("#sheet");
const viewer = $("#viewer");

function show(title, children, isWide = false) {
  const close = h("button", { type: "button", "data-close": "" }, "Close", kbd("Esc"));
  const heading = h("div.heading", {}, h("h2", { id: "sheet-title" }, title), close);
  sheet.classList.toggle("wide", isWide);
  sheet.replaceChildren(h("div", {}, heading, children));
  sheet.showModal();
  sheet.querySelector("input, .primary")?.focus();
}

/** A form whose `submit` may fail. Its message then stays in the dialog, beside what was typed. */
function form(submit, ...children) {
  const error = h("p.error", { role: "alert" });
  let isBusy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    await submit().then(
      () => sheet.close(),
      (failure) => fill(error, failure.message),
    );
    isBusy = false;
  }
  return h("form", { onsubmit }, children[0], error, children.slice(1));
}

const textField = (label, value = "") =>
  h("input", { type: "text", "aria-label": label, value, autocomplete: "off", maxlength: 200 });
const submitButton = (text) => h("button.primary", {}, text, kbd("Enter"));

export function askName(title, verb, value, submit) {
  const input = textField("Class name", value);
  const hint = h("p", {}, "The model reads the name, so plain English words work best.");
  show(
    title,
    form(() => submit(input.value), input, hint, submitButton(verb)),
  );
  input.select();
}

export function askToConfirm(title, text, verb, submit) {
  show(title, form(submit, h("p", {}, text), submitButton(verb)));
}

/** Choose one of `names` by typing. With `create`, a text that is no name can become a class. */
export function pickClass(title, names, choose, create) {
  const input = textField("Class");
  const list = h("div.options", { role: "listbox", id: "options" });
  let options = [];
  let place = 0;
  const element = form(async () => options[place]?.run(), input, list);
  const plain = (name) =>
    shown(name)
      .toLowerCase()
      .replace(/[\s_-]+/g, " ")
      .trim();

  function update() {
    const typed = plain(input.value);
    const rank = (name) => (plain(name) === typed ? 0 : plain(name).startsWith(typed) ? 1 : 2);
    const found = names
      .filter((name) => plain(name).includes(typed))
      .sort((a, b) => rank(a) - rank(b));
    options = found.map((name) => ({ text: named(name), run: () => choose(name) }));
    if (create && typed && !found.some((name) => rank(name) === 0)) {
      options.push({ text: `New class “${input.value.trim()}”`, run: () => create(input.value) });
    }
    place = Math.max(0, Math.min(place, options.length - 1));
    const rows = options.map(({ text }, n) => {
      const onclick = () => {
        place = n;
        element.requestSubmit();
      };
      return h(
        "div",
        { role: "option", id: `option-${n}`, "aria-selected": n === place, onclick },
        text,
      );
    });
    list.replaceChildren(...(rows.length ? rows : [h("p", {}, "No class has such a name.")]));
    input.setAttribute("aria-activedescendant", `option-${place}`);
    rows[place]?.scrollIntoView({ block: "nearest" });
  }

  input.placeholder = create ? "Type a class, or a new name" : "Type a class";
  input.setAttribute("aria-controls", "options");
  input.oninput = () => {
    place = 0;
    update();
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    place += step;
    update();
  };
  update();
  show(title, element);
}

export function showUnreadable() {
  const { unreadable, examples } = state.status;
  const rows = examples.map(([path, reason]) => h("p", {}, h("code", {}, path), `: ${reason}`));
  const rest =
    unreadable > rows.length &&
    h("p", {}, "The tags file gives the reason for each of the others.");
  show(`${counted(unreadable, "file")} cannot be read`, [...rows, rest], true);
}

/** `groups` has a list of [keys, text] for each heading. */
export function showKeys(groups) {
  const row = ([keys, text]) => h("div", {}, h("span", {}, text), keys.split(" ").map(kbd));
  const sections = Object.entries(groups).map(([title, rows]) =>
    h("section", {}, h("h3", {}, title), rows.map(row)),
  );
  show("Keys", h("div.keys", {}, sections), true);
}

export function showFinish() {
  const { file, outputs, pictures, ready, unreadable } = state.status;
  const code = (text) => h("code", {}, text);

  function step(what, title, about, verb, report) {
    const result = h("p", { role: "status" });
    async function onclick({ currentTarget: target }) {
      if (target.ariaBusy) return;
      target.ariaBusy = "true";
      result.className = "";
      fill(result);
      fill(target, icon("busy"), "Writing");
      try {
        fill(result, report(await call("finish", { what })));
        result.className = "good";
      } catch (failure) {
        fill(result, failure.message);
        result.className = "error";
      }
      fill(target, verb);
      target.ariaBusy = null;
    }
    const action = h(what === "keywords" ? "button" : "button.primary", { onclick }, verb);
    return h("div.step", {}, h("div", {}, h("b", {}, title), h("p", {}, about), result), action);
  }

  const listed = (counts, words = {}) =>
    Object.entries(counts)
      .filter(([, n]) => n)
      .map(([key, n]) => `${number(n)} ${words[key] ?? key}`)
      .join(", ");
  const sources = {
    person: "from you",
    burst: "from their bursts",
    model: "from the model",
    "": "with no tag",
  };
  const waiting = pictures - ready - unreadable;
  show(
    "Finish",
    [
      h(
        "p",
        {},
        "Your labels are in ",
        code(file),
        ", which ",
        code("pipeline run --dataset"),
        " takes. You can go on labelling afterwards.",
      ),
      state.unsaved.size > 0 &&
        h("p.warning", {}, "Some decisions are not saved, and will be left out."),
      waiting > 0 &&
        h(
          "p.warning",
          {},
          `Features are missing for ${counted(waiting, "picture")}. Only your labels can tag those.`,
        ),
      step(
        "tags",
        "Tags",
        [
          "A row for every picture in ",
          code(outputs.tags),
          ". Your label always beats the model's.",
        ],
        "Write tags",
        (counts) => `Written: ${listed(counts, sources)}.`,
      ),
      step(
        "model",
        "Model",
        [
          code(outputs.model),
          ", which tags new pictures through ",
          code("pipeline predict --model"),
          ".",
        ],
        "Export model",
        ({ calibrated_on: count }) =>
          count
            ? `Exported, and calibrated on ${counted(count, "random picture")}.`
            : "Exported, uncalibrated. Spot checks calibrate it.",
      ),
      step(
        "keywords",
        "Keywords",
        "An XMP sidecar beside each photo, for photo programs. The photos are not changed.",
        "Write sidecars",
        (counts) => `Sidecars: ${listed(counts) || "none"}.`,
      ),
    ],
    true,
  );
}

let viewed = null; // the card in the larger view, and its scores once they are known

export function showViewer() {
  viewed = null;
  viewer.showModal();
  viewer.focus();
  drawViewer();
}

function drawViewer() {
  const card = state.cards[state.cursor];
  if (!viewer.open) return;
  if (!card) return viewer.close();
  if (viewed?.card !== card) {
    const mine = (viewed = { card, scores: [] });
    const onerror = ({ target }) =>
      target.replaceWith(h("div.gone", {}, "This file cannot be read."));
    $(".stage").replaceChildren(
      h("img", { src: `pictures/${card.id}/large`, alt: card.path, onerror }),
    );
    call("scores", { id: card.id }).then(
      ({ scores }) => {
        mine.scores = scores;
        drawViewer();
      },
      () => {},
    ); // the status line reports a server that has gone
  }
  const title = viewer.querySelector("h2");
  if (state.unsaved.has(card.id)) {
    fill(title, state.saveError ? h("span.error", {}, "Not saved") : "Saving");
  } else if (card.label) {
    fill(title, h("span.labelled", {}, icon("done"), ` ${shown(card.label)}`));
  } else {
    fill(title, card.guess ? `${shown(card.guess)}?` : "No guess");
  }
  fill($(".path"), card.path);
  fill(
    $(".scores"),
    viewed.scores.map(([name, value]) =>
      button(
        "button.plain",
        "label",
        name,
        { title: "Give it this label" },
        named(name),
        h("span.count", {}, score(value)),
        h("progress", { value }),
      ),
    ),
  );
  const action = (name, value, text, key) => button("button", name, value, {}, text, kbd(key));
  fill(
    $(".buttons"),
    action("step", -1, "Previous", "←"),
    action("step", 1, "Next", "→"),
    action("pick", null, "Move to…", "M"),
    action("label", NONE, "None", "0"),
    action("like", null, "More like this", "L"),
    action("label", null, "No label", "X"),
    button("button.primary", "confirm", null, {}, card.label ? "Keep" : "Confirm", kbd("Enter")),
  );
}

document.addEventListener("drawn", drawViewer);
for (const dialog of [sheet, viewer]) {
  dialog.addEventListener("click", ({ target }) => {
    if (target.closest("[data-close]")) dialog.close();
  });
  dialog.addEventListener("pointerdown", ({ target }) => target === dialog && dialog.close());
}

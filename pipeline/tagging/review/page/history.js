// The browser's Back and Forward: they close a dialog, or return to a view as it was left.

import { inTurn, loadPage, returnTo } from "./actions.js";
import { state, thisPage } from "./state.js";

const pages = new Map(); // by depth in the history
let depth = history.state?.depth ?? 0;
const isShown = (view) => JSON.stringify(view) === JSON.stringify(state.view);

export const canGoBack = () => depth > 0;

function push(entry) {
  pages.set(depth, thisPage());
  history.replaceState({ depth, view: state.view }, "");
  history.pushState({ ...entry, depth: ++depth }, "");
}

export function visit(view) {
  if (!isShown(view)) push({ view });
  return loadPage(view, []);
}

/** Add an entry for Back to use up on a dialog, unless one is left from an earlier dialog. */
export function expectBack() {
  if (!history.state?.isSpare) push({ view: state.view, isSpare: true });
}

window.addEventListener("popstate", ({ state: entry }) => {
  const [dialogs, from] = [document.querySelectorAll("dialog[open]"), depth];
  depth = entry?.depth ?? 0;
  dialogs.forEach((dialog) => dialog.close());
  inTurn(async () => {
    pages.set(from, thisPage());
    if (!entry?.view) return;
    if (isShown(entry.view))
      return !dialogs.length && depth > 0 && history.go(depth < from ? -1 : 1);
    const page = pages.get(depth);
    await (page?.cards.length && page.view.kind !== "check"
      ? returnTo(page)
      : loadPage(entry.view, []));
  });
});

// The view is the query of the page's address, and nothing else holds it.
import { html, useEffect, useState } from "./ui.js";

const listeners = new Set();
const announce = () => listeners.forEach((listener) => listener(readView()));
export const readView = () => Object.fromEntries(new URLSearchParams(location.search));
addEventListener("popstate", announce);

export function useView() {
  const [view, setView] = useState(readView);
  useEffect(() => {
    listeners.add(setView);
    return () => listeners.delete(setView);
  }, []);
  return view;
}

/** The address of this view with some keys changed. Empty values are left out. */
function addressOf(changes) {
  const entries = Object.entries({ ...readView(), ...changes });
  const query = new URLSearchParams(entries.filter(([, value]) => value != null && value !== ""));
  return `${location.pathname}?${query}`;
}

export function go(changes, { replace = false } = {}) {
  const address = addressOf(changes);
  if (address === location.pathname + location.search) return;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  announce();
}

/** For `go`: every key is cleared, but these. */
export const onlyWith = (kept) => ({
  ...Object.fromEntries(Object.keys(readView()).map((key) => [key, null])),
  ...kept,
});

/** A key that holds JSON. An address that was cut short gives the fallback. */
export function parsed(text, fallback) {
  try {
    return JSON.parse(text) ?? fallback;
  } catch {
    return fallback;
  }
}

export const number = (text, fallback) => (/^\d+$/.test(text ?? "") ? Number(text) : fallback);

export function Link({ to, children, ...rest }) {
  function follow(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(to);
  }
  return html`<a href=${addressOf(to)} onClick=${follow} ...${rest}>${children}</a>`;
}

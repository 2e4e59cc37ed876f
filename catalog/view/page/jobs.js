// Requests to the server. Each answer is a stream of messages, which are merged into one object.
import { useEffect, useRef, useState } from "./ui.js";

const RETRY_MS = 1000, DRAW_MS = 500;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const GONE = "The viewer has stopped. Start `catalog view` again, and open the address that it prints.";

/** What all jobs learn of the catalog: who has it locked, and how often it has changed. */
const shared = { locks: new Map(), changes: 0, listeners: new Set() };
const announce = () => shared.listeners.forEach((listener) => listener({}));

export function useCatalog() {
  const [, redraw] = useState();
  useEffect(() => {
    shared.listeners.add(redraw);
    return () => shared.listeners.delete(redraw);
  }, []);
  return { lock: [...shared.locks.values()][0], changes: shared.changes };
}

/** Gives the whole answer. `onAnswer` gets it as it grows. While others write, it asks again. */
export async function call(job, request, { signal, onAnswer = () => {} } = {}) {
  const self = {};
  try {
    for (;;) {
      const answer = await attempt(job, request, signal, (some) => {
        if (some.isLocked || !Object.keys(some).length) return;
        if (shared.locks.delete(self)) announce();
        onAnswer(some);
      });
      if (!answer.isLocked) return answer;
      shared.locks.set(self, answer.error);
      announce();
      await pause(RETRY_MS);
    }
  } finally {
    if (shared.locks.delete(self)) announce();
  }
}

async function attempt(job, request, signal, onAnswer) {
  let [answer, timer] = [{}, null];
  function draw() {
    clearTimeout(timer);
    timer = null;
    onAnswer(answer);
  }
  try {
    // A tag must arrive even if the tab is closed at once.
    const options = { method: "POST", body: JSON.stringify(request), keepalive: job === "tag" };
    const response = await fetch(`api/${job}`, { ...options, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; response.ok; ) {
      const { value, done } = await reader.read();
      if (done) break;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      answer = lines.map((line) => JSON.parse(line)).reduce(merged, answer);
      noteVersion(answer.version);
      // Each card by itself would have the page laid out anew, on the cores that make the rest.
      if (answer.done || !answer.entries || answer.html) draw();
      else timer ??= setTimeout(draw, DRAW_MS);
    }
  } catch (error) {
    if (!(error instanceof TypeError || signal?.aborted)) throw error;
  }
  if (!answer.done && !signal?.aborted) {
    answer = { ...answer, error: GONE, done: true };
    draw();
  }
  return answer;
}

function merged(answer, message) {
  const next = { ...answer };
  for (const [key, value] of Object.entries(message)) {
    const isObject = value !== null && typeof value === "object";
    if (Array.isArray(value)) next[key] = (next[key] ?? []).concat(value);
    else next[key] = isObject ? { ...next[key], ...value } : value;
  }
  return next;
}

const versions = new Set();
function noteVersion(version) {
  if (!version || versions.has(version)) return;
  shared.changes += versions.add(version).size > 1;
  announce();
}

/**
 * The answer to a request, which is made again whenever it or the catalog changes. With no request,
 * nothing is asked. Until the new answer starts, the last one is given as `isStale`.
 */
export function useJob(job, request, { followsCatalog = true } = {}) {
  const { changes } = useCatalog();
  const [tries, setTries] = useState(0);
  const [last, setLast] = useState({ answer: {} });
  const stopper = useRef();
  const key = request && JSON.stringify([request, tries, followsCatalog && changes]);
  useEffect(() => {
    if (!key) return;
    const { signal } = (stopper.current = new AbortController());
    const onAnswer = (answer) => signal.aborted || setLast({ key, answer });
    call(job, request, { signal, onAnswer });
    return () => stopper.current.abort();
  }, [key]);

  const isStale = last.key !== key;
  function stop() {
    stopper.current.abort();
    setLast({ key, answer: { ...(isStale ? {} : last.answer), done: true, isStopped: true } });
  }
  return {
    ...(key ? last.answer : {}),
    ...(isStale && { error: undefined }),
    isStale,
    isLoading: Boolean(key) && (isStale || !last.answer.done),
    retry: () => setTries(tries + 1),
    stop,
  };
}

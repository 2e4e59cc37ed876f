// Tags. Each change is written behind the earlier ones, and shows once it is stored.
import { call } from "./jobs.js";
import { useRef, useState } from "./ui.js";

export function useTags(stored = []) {
  const [state, setState] = useState({ changed: {}, counts: null, error: null, pending: 0 });
  const queue = useRef(Promise.resolve());
  const names = useRef([]); // It only grows, so that each number key keeps its tag.
  const counts = state.counts ?? stored;
  const learn = (name) => names.current.includes(name) || names.current.push(name);
  counts.forEach(({ label }) => learn(label));

  /** `row` may be a promise of an address. With no `isOn`, the tag is turned over. */
  function set(row, tag, isOn = null) {
    learn(tag);
    setState((old) => ({ ...old, error: null, pending: old.pending + 1 }));
    queue.current = queue.current.then(async () => {
      const { error, id, own, tags } = await call("tag", { ...(await row), tag, is_on: isOn });
      setState((old) => {
        const outcome = error ? { error } : { counts: tags, changed: { ...old.changed, [id]: own } };
        return { ...old, ...outcome, pending: old.pending - 1 };
      });
    });
  }
  const of = (entry) => state.changed[entry.id] ?? entry.tags ?? [];
  return { names: names.current, counts, of, set, error: state.error, pending: state.pending };
}

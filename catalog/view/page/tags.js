// Tags. A change shows at once, and is written behind the earlier ones.
import { call } from "./jobs.js";
import { useRef, useState } from "./ui.js";

export function useTags(stored = []) {
  const [state, setState] = useState({ changed: {}, counts: null, error: null, pending: 0 });
  const queue = useRef(Promise.resolve());
  const names = useRef([]); // It only grows, so that each number key keeps its tag.
  const counts = state.counts ?? stored;
  const learn = (name) => names.current.includes(name) || names.current.push(name);
  counts.forEach(({ label }) => learn(label));

  const of = (entry) => state.changed[entry.id] ?? entry.tags ?? [];

  function set(entry, tag, isOn) {
    const change = (old, on) => {
      const others = (old.changed[entry.id] ?? entry.tags).filter((other) => other !== tag);
      return { ...old.changed, [entry.id]: on ? [...others, tag] : others };
    };
    learn(tag);
    setState((old) => ({ ...old, changed: change(old, isOn), error: null, pending: old.pending + 1 }));
    queue.current = queue.current.then(async () => {
      const { error, tags } = await call("tag", { id: entry.id, tag, is_on: isOn });
      setState((old) => {
        const outcome = error ? { error, changed: change(old, !isOn) } : { counts: tags };
        return { ...old, ...outcome, pending: old.pending - 1 };
      });
    });
  }
  return { names: names.current, counts, of, set, error: state.error, pending: state.pending };
}

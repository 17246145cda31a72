import { useEffect, useRef, useState } from "preact/hooks";
import { BoxMatches } from "../../protocol";
import { Path } from "../parts/text";
import { Explorer } from "./explorer";

const PAUSE = 80; // milliseconds without a key, before the kernel is asked

export function Search({ explorer, prefix }: { explorer: Explorer; prefix: string }) {
  const [text, setText] = useState("");
  const [found, setFound] = useState<BoxMatches & { text: string; failure?: string }>();
  const [place, setPlace] = useState(0);
  const [isOpen, setOpen] = useState(false);
  const list = useRef<HTMLUListElement>(null);
  const wanted = isOpen && text.trim();
  const { version } = explorer;
  useEffect(() => {
    if (!wanted) return;
    let isCurrent = true;
    const timer = setTimeout(() => {
      void explorer
        .ask("search", { text: wanted })
        .catch((error: Error) => ({ matches: [], total: 0, failure: error.message }))
        .then((answer) => isCurrent && setFound({ ...answer, text: wanted }));
    }, PAUSE);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [explorer, wanted, version]);
  useEffect(() => list.current?.children[place]?.scrollIntoView({ block: "nearest" }), [place]);

  const shown = wanted ? found : undefined;
  const choose = (id: string) => {
    setOpen(false);
    explorer.reveal(id);
    list.current?.closest(".tsg-root")?.querySelector<HTMLElement>(".tsg-surface")?.focus();
  };
  // Enter may come before the matches do.
  const chooseCurrent = async (text: string) => {
    const { matches } = found?.text === text ? found : await explorer.ask("search", { text });
    if (matches[place]) choose(matches[place].id);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const [by, count] = [{ ArrowDown: 1, ArrowUp: -1 }[event.key], shown?.matches.length];
    if (by && count) setPlace((place + by + count) % count);
    else if (by) setOpen(true);
    else if (event.key === "Enter") chooseCurrent(text.trim()).catch(() => setOpen(true));
    else if (event.key === "Escape" && shown) setOpen(false);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  return (
    <div class="tsg-search">
      <input
        class="tsp-field"
        type="text"
        role="combobox"
        aria-label="Search the graph"
        aria-expanded={!!shown}
        aria-controls={`${prefix}-matches`}
        aria-activedescendant={shown?.matches[place] && `${prefix}-match-${place}`}
        placeholder="Search names, ops and classes"
        spellcheck={false}
        autocomplete="off"
        value={text}
        onInput={(event) => {
          setText(event.currentTarget.value);
          setPlace(0);
          setOpen(true);
        }}
        onFocus={() => setOpen(true)}
        onBlur={() => setOpen(false)}
        onKeyDown={onKeyDown}
      />
      <div class="tsg-matches" hidden={!shown} onMouseDown={(event) => event.preventDefault()}>
        <ul ref={list} id={`${prefix}-matches`} role="listbox" aria-label="Matches" tabIndex={-1}>
          {shown?.matches.map((match, index) => (
            <li
              id={`${prefix}-match-${index}`}
              role="option"
              aria-selected={index === place}
              onClick={() => choose(match.id)}
            >
              <Path text={match.name} />
              <span class="tsp-muted">{match.subtitle || match.title}</span>
            </li>
          ))}
        </ul>
        <p role="status">{shown && (shown.failure ?? summary(shown))}</p>
      </div>
    </div>
  );
}

function summary({ matches, total }: BoxMatches): string {
  if (total > matches.length) return `The first ${matches.length} of ${total.toLocaleString("en")}`;
  return total ? `${total} found` : "Nothing matches. * stands for any text.";
}

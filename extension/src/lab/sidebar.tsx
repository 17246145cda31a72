import { useEffect, useRef } from "preact/hooks";
import { Observable } from "../observable";
import { useKernel, useUpdates } from "../views/context";
import { Icon, IconButton } from "../views/parts/icons";
import { SECTION_NAMES, SectionName, SECTIONS } from "../views/sections";
import { Connection } from "./connection";

/** Which sections are open. Commands and the graph's tab open them too. */
export class Sections extends Observable {
  readonly open = new Set(SECTION_NAMES.filter((name) => SECTIONS[name].startsOpen));
  /** The section to scroll to. It is a new object each time that it is asked for. */
  wanted: { name: SectionName } | null = null;

  set(name: SectionName, isOpen: boolean): void {
    if (isOpen) this.open.add(name);
    else this.open.delete(name);
    this.wanted = isOpen ? { name } : null;
    this.notify();
  }
}

interface SidebarProps {
  connection: Connection;
  sections: Sections;
  openTab: (name: string) => void;
}

export function Sidebar({ connection, sections, openTab }: SidebarProps) {
  useUpdates(connection);
  useUpdates(sections);
  const { reveal } = useKernel();
  return (
    <>
      <header class="tsp-header">
        <h2>Tensorscope</h2>
        <span class="tsp-grow tsp-muted">{connection.notebook?.title.label}</span>
        <IconButton icon="graph" label="Open the graph" onClick={() => reveal("Graph")} />
      </header>
      <div class="tsp-sections">
        {SECTION_NAMES.map((name) => (
          <Section key={name} {...{ name, sections, openTab }} />
        ))}
      </div>
      {connection.printed && (
        <div class="tsp-printed">
          <pre aria-label="Printed by the model" tabIndex={0}>
            {connection.printed}
          </pre>
          <IconButton icon="remove" label="Dismiss" onClick={() => connection.dismissPrinted()} />
        </div>
      )}
    </>
  );
}

function Section({
  name,
  sections,
  openTab,
}: Omit<SidebarProps, "connection"> & { name: SectionName }) {
  const { state } = useKernel();
  const { View, aside, opensFor, isLazy, hasTab } = SECTIONS[name];
  const occasion = opensFor?.(state) ?? null;
  useEffect(() => {
    if (occasion !== null) sections.set(name, true);
  }, [occasion, name, sections]);
  const element = useRef<HTMLElement>(null);
  const isOpen = sections.open.has(name);
  const wanted = sections.wanted?.name === name ? sections.wanted : null;
  useEffect(() => {
    if (!wanted || !element.current) return;
    // Its contents are still on their way, so follow it for a moment as it grows.
    const observer = new ResizeObserver(([entry]) =>
      entry?.target.scrollIntoView({ block: "nearest" }),
    );
    observer.observe(element.current);
    const timer = setTimeout(() => observer.disconnect(), 1500);
    return () => {
      clearTimeout(timer);
      observer.disconnect();
    };
  }, [wanted]);
  return (
    <section class="tsp-section" aria-label={name} ref={element}>
      <h3>
        <button aria-expanded={isOpen} onClick={() => sections.set(name, !isOpen)}>
          <Icon name="caret" />
          <span class="tsp-section-name">{name}</span>
          <span class="tsp-aside">{aside?.(state)}</span>
        </button>
      </h3>
      {(isOpen || !isLazy) && (
        <div hidden={!isOpen}>
          <View />
          {hasTab && state.trace && (
            <div class="tsp-caption">
              <button class="tsp-link" onClick={() => openTab(name.toLowerCase())}>
                Open in a tab
              </button>
            </div>
          )}
        </div>
      )}
    </section>
  );
}

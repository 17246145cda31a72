import { ComponentChildren } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { ComparePanel } from "../views/compare";
import { PanelName, useKernel, useUpdates, useVerdicts } from "../views/context";
import { FindingsPanel } from "../views/findings";
import { HooksPanel } from "../views/hooks";
import { ModelPanel } from "../views/model";
import { Icon, IconButton } from "../views/parts/icons";
import { Verdict } from "../views/parts/text";
import { StepperPanel } from "../views/stepper";
import { StepsPanel } from "../views/steps";
import { TensorPanel } from "../views/tensor";
import { Connection } from "./connection";

/** Which sections are open. Commands and the graph's tab open them too. */
export class Sections {
  readonly open = new Set<PanelName>(["Model", "Hooks", "Findings", "Steps"]);
  /** The section to scroll to. It is a new object each time that it is asked for. */
  wanted: { name: PanelName } | null = null;
  private readonly listeners = new Set<() => void>();

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  set(name: PanelName, isOpen: boolean): void {
    if (isOpen) this.open.add(name);
    else this.open.delete(name);
    this.wanted = isOpen ? { name } : null;
    for (const listener of this.listeners) listener();
  }
}

interface SidebarProps {
  connection: Connection;
  sections: Sections;
  openTab: (name: "steps" | "tensor") => void;
}

export function Sidebar({ connection, sections, openTab }: SidebarProps) {
  useUpdates(connection);
  useUpdates(sections);
  const { state, reveal } = useKernel();
  const { trace, hooks } = state;
  const verdicts = useVerdicts();
  const pausedId = state.debugger && !state.debugger.done ? state.debugger.id : null;
  useEffect(() => {
    if (pausedId !== null) sections.set("Stepper", true);
  }, [pausedId, sections]);
  const tabLink = (name: "steps" | "tensor") =>
    trace && (
      <div class="tsp-caption">
        <button class="tsp-link" onClick={() => openTab(name)}>
          Open in a tab
        </button>
      </div>
    );
  return (
    <>
      <header class="tsp-header">
        <h2>Tensorscope</h2>
        <span class="tsp-grow tsp-muted">{connection.notebook?.title.label}</span>
        <IconButton icon="graph" label="Open the graph" onClick={() => reveal("Graph")} />
      </header>
      <div class="tsp-sections">
        <Section name="Model" sections={sections} aside={state.scope?.name}>
          <ModelPanel cells={connection.cells} />
        </Section>
        <Section name="Hooks" sections={sections} aside={hooks.length || ""}>
          <HooksPanel />
        </Section>
        <Section name="Stepper" sections={sections}>
          <StepperPanel />
        </Section>
        <Section name="Findings" sections={sections} aside={<Verdict badges={verdicts.trace} />}>
          <FindingsPanel />
        </Section>
        <Section
          name="Steps"
          sections={sections}
          aside={
            trace && [trace.steps.toLocaleString("en"), trace.time].filter(Boolean).join(" in ")
          }
        >
          <StepsPanel />
          {tabLink("steps")}
        </Section>
        <Section name="Tensor" sections={sections}>
          <TensorPanel />
          {tabLink("tensor")}
        </Section>
        <Section
          name="Compare"
          sections={sections}
          aside={<Verdict badges={verdicts.comparison} />}
        >
          <ComparePanel cells={connection.cells} />
        </Section>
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

interface SectionProps {
  name: PanelName;
  sections: Sections;
  aside?: ComponentChildren;
  children: ComponentChildren;
}

function Section({ name, sections, aside, children }: SectionProps) {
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
          <span class="tsp-aside">{aside}</span>
        </button>
      </h3>
      {/* A closed tensor would still be fetched. The others keep what was typed in them. */}
      {(isOpen || name !== "Tensor") && <div hidden={!isOpen}>{children}</div>}
    </section>
  );
}

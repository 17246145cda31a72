import { useState } from "preact/hooks";
import { DetailSection, DrawnBox } from "../../protocol";
import { once } from "../parts/fields";
import { IconButton } from "../parts/icons";
import { Progress, Prose } from "../parts/text";
import { Explorer } from "./explorer";
import { GraphProps } from "./host";

interface PaneProps {
  explorer: Explorer;
  box: DrawnBox;
  host: GraphProps;
}

export function DetailsPane({ explorer, box, host }: PaneProps) {
  const { actions, measure } = host;
  const { name, target, hasUnmeasured, marks = [], sections = [] } = explorer.details ?? {};
  const subject = `${explorer.version} ${box.id}`;
  const [latest, setLatest] = useState<{
    subject: string;
    section?: DetailSection;
    error?: string;
  }>();
  const measured = latest?.subject === subject ? latest : undefined;
  const read = () => {
    setLatest({ subject });
    const settle = (outcome: object) =>
      setLatest((x) => (x?.subject === subject ? { subject, ...outcome } : x));
    measure?.(box.id).then(
      (section) => settle({ section }),
      ({ message }: Error) => settle({ error: message }),
    );
  };
  const offered = target ? actions.filter((action) => action.offered(target)) : [];
  return (
    <aside class="tsg-details" aria-label="Details" tabIndex={0}>
      <header>
        <div>
          <b>{box.title}</b> <span class="tsp-muted">{box.subtitle}</span>
          {name && name !== box.title && <p class="tsp-mono tsp-muted">{wrapped(name)}</p>}
        </div>
        <IconButton icon="remove" label="Close details" onClick={() => explorer.select(null)} />
      </header>
      <div class="tsg-actions">
        {box.opens && (
          <button class="tsp-button" onClick={() => explorer.toggle(box.id)}>
            {explorer.picture?.boxes.get(box.id)?.item.children.length ? "Collapse" : "Expand"}
          </button>
        )}
        {offered.map(({ label, run }) => (
          <button key={label} class="tsp-button" onClick={once(() => run(target!))}>
            {label}
          </button>
        ))}
        {measure && hasUnmeasured && !measured && (
          <button class="tsp-button" onClick={read}>
            Weight statistics
          </button>
        )}
      </div>
      {measured && <Progress busy={!measured.section && !measured.error} error={measured.error} />}
      {measured?.section && (
        <Section {...measured.section} explorer={explorer} owner={name ?? ""} />
      )}
      {marks.map(({ role, text }) => (
        <p class={`tsg-mark tsg-${role}`}>
          <Prose text={text} />
        </p>
      ))}
      {sections.map((section) => (
        <Section {...section} explorer={explorer} owner={name ?? ""} />
      ))}
    </aside>
  );
}

function Section(props: DetailSection & { explorer: Explorer; owner: string }) {
  const { title, rows, more, explorer, owner } = props;
  // What lies in the same module is named from there.
  const home = `${owner.split(":")[0]}.`;
  const local = (name: string) => (name.startsWith(home) ? name.slice(home.length) : name);
  const areTensors = ["Inputs", "Outputs", "Stored tensors", "Weight statistics"].includes(title);
  return (
    <section>
      {title && <h4>{title}</h4>}
      <dl class={areTensors ? "tsg-tensors" : "tsp-pairs"}>
        {rows.map(([name = "", text, note, leadsTo]) => (
          <>
            <dt title={name}>
              {leadsTo ? (
                <button class="tsp-link" onClick={() => explorer.reveal(leadsTo)}>
                  {wrapped(local(name))}
                </button>
              ) : (
                wrapped(local(name))
              )}
            </dt>
            <dd>
              {name === "code" ? <code>{text}</code> : text}
              {note && <p class="tsp-muted">{note}</p>}
            </dd>
          </>
        ))}
      </dl>
      {more > 0 && <p class="tsp-muted">and {more.toLocaleString("en")} more</p>}
    </section>
  );
}

function wrapped(path: string) {
  return path.split(/(?<=[.:/])/).map((piece) => [piece, <wbr />]);
}

import { useState } from "preact/hooks";
import { WatchFinding, WatchFrame } from "../../protocol";
import { Host } from "../context";
import { Badge, JumpLink, Notes, Prose, Remark, Verdict } from "../parts/text";
import { Curves } from "./curves";
import { Contact } from "./feed";

const UNHEARD = {
  waiting: "The kernel has not yet said how it went on.",
  lost: "The kernel no longer has it, so how it ended is not known.",
};

/** One moment of a watch. */
export function WatchView(props: { frame: WatchFrame; contact: Contact; jump: Host["jump"] }) {
  const { frame, contact, jump } = props;
  const isUnheard = frame.status === "running" && contact !== "heard";
  const status = isUnheard ? "unknown" : frame.status;
  const badges = frame.badges.map(([level, text]): (typeof frame.badges)[number] => [
    level,
    isUnheard ? text.replace("still running", "not seen to end") : text,
  ]);
  const place = frame.cell === null ? "" : ` in cell ${frame.cell}`;
  const more = frame.findingCount - frame.findings.length;
  return (
    <div class="tsp-panel tsp-watch">
      <div class="tsp-heading">
        <b class="tsp-title">Watch of {frame.name}</b>
        <span class={`tsp-status tsp-is-${status}`} role="status">
          {isUnheard ? "was running" : status}
        </span>
        <Verdict badges={badges} />
      </div>
      <Remark>
        {[...frame.facts, duration(frame.seconds)].join(" · ")} · watch {frame.number}
        {place}, started {moment(frame.started)}
      </Remark>
      {isUnheard && (
        <Notes
          texts={[`This is as of ${moment(frame.started + frame.seconds)}. ${UNHEARD[contact]}`]}
          areGaps
        />
      )}
      <Notes texts={frame.gaps} areGaps />
      <Notes texts={frame.notes} />
      <Curves frame={frame} />
      <ul class="tsp-faults" aria-label="Findings of the watch">
        {frame.findings.map((found) => (
          <Fault
            key={`${found.check} ${found.module} ${found.place?.label}`}
            {...{ found, jump }}
          />
        ))}
      </ul>
      {more > 0 && (
        <Remark>
          {more} more are in <code>watch.findings</code>.
        </Remark>
      )}
      {Object.keys(frame.checks).length > 0 && (
        <details>
          <summary>Which checks ran</summary>
          {Object.entries(frame.checks).map(([label, text]) => (
            <p class="tsp-remark">
              <b>{label}:</b> {text}
            </p>
          ))}
        </details>
      )}
    </div>
  );
}

function Fault({ found, jump }: { found: WatchFinding; jump: Host["jump"] }) {
  const [isOpen, setOpen] = useState(true);
  const { place } = found;
  const where = [found.op, found.module && `in ${found.module}`].filter(Boolean).join(" ");
  const parts = { Cause: found.cause, Try: found.hint };
  return (
    <li class="tsp-details">
      <button class="tsp-finding" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
        <span class="tsp-heading">
          <Badge kind={found.severity}>{found.severity}</Badge>
          <span class="tsp-mono tsp-muted">{found.check}</span>
          <span class="tsp-mono">{where}</span>
          {found.iteration !== null && (
            <span class="tsp-muted">from iteration {found.iteration.toLocaleString("en")}</span>
          )}
        </span>
        <b>
          <Prose text={found.description} />
        </b>
      </button>
      {isOpen && found.details && (
        <p>
          <Prose text={found.details} />
        </p>
      )}
      {isOpen && place && (
        <div class="tsp-place">
          <JumpLink {...{ place, jump }} />
          {place.text && (
            <div class="tsp-source tsp-wrap">
              <div>{place.text}</div>
            </div>
          )}
        </div>
      )}
      {Object.entries(parts).map(
        ([label, text]) =>
          isOpen &&
          text && (
            <p>
              <b class="tsp-label">{label}</b> <Prose text={text} />
            </p>
          ),
      )}
    </li>
  );
}

function duration(seconds: number): string {
  const minutes = Math.floor(seconds / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${seconds.toFixed(1)} s`;
}

/** With the date, unless that is today's. */
function moment(seconds: number): string {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

import { useEffect, useState } from "preact/hooks";
import { WatchFrame } from "../../protocol";
import { Host, useAnswer, useKernel, useUpdates } from "../context";
import { Choice } from "../parts/fields";
import { Badge, Failure, InPython, Remark, Stale, Verdict } from "../parts/text";
import { WatchFeed } from "./feed";
import { WatchView } from "./watch";

function useFeed(): WatchFeed | null {
  const feed = useKernel().watches?.() ?? null;
  useUpdates(feed);
  return feed;
}

/** It changes when a watch starts. */
export function useAnnouncedWatch(): string | null {
  return useFeed()?.announced ?? null;
}

/** The latest watch's state, for the section's heading. */
export function TrainingVerdict() {
  const [frame, { watch }] = [useFeed()?.frames[0], useKernel().state];
  if (!frame) return null;
  if (frame.status !== "running" && watch?.number === frame.number && watch.stale) {
    return <Badge kind="incomplete">out of date</Badge>;
  }
  const faults = frame.badges.filter(([level]) => level !== "incomplete");
  return frame.status === "running" ? (
    <>
      running <Verdict badges={faults} />
    </>
  ) : (
    <Verdict badges={frame.badges} />
  );
}

export function TrainingPanel() {
  const { state, jump, reveal } = useKernel();
  const [feed, { watch }] = [useFeed(), state];
  const frames = feed?.frames ?? [];
  const isMissed = !!watch && watch.number > (frames[0]?.number ?? 0);
  const { result, error } = useAnswer("training.latest", isMissed ? {} : null, watch?.number);
  useEffect(() => void (result && feed?.hear(result)), [feed, result]);
  // A choice among the earlier watches holds until a new one starts.
  const [choice, setChoice] = useState({ output: "", newest: 0 });
  const newest = frames[0];
  if (!newest) {
    return (
      <div class="tsp-panel">
        <Remark>
          To follow a training loop here, start its cell with <code>%%tensorscope --watch</code>, or
          put it inside <code>with scope.watch():</code>.
        </Remark>
        <Failure text={error} />
      </div>
    );
  }
  const chosen = frames.find((x) => x.output === choice.output && newest.number === choice.newest);
  const frame = chosen ?? newest;
  const own = frame === newest && watch?.number === frame.number ? watch : null;
  return (
    <div class="tsp-panel">
      {frames.length > 1 && (
        <Choice
          label="Watch"
          value={frame.output}
          onChange={(output) => setChoice({ output, newest: newest.number })}
        >
          {frames.map(({ output, number, name, status }) => (
            <option value={output}>{`Watch ${number}: ${name}, ${status}`}</option>
          ))}
        </Choice>
      )}
      {frame.status !== "running" && <Stale reason={own?.stale} />}
      <WatchView key={frame.output} frame={frame} contact="heard" jump={jump} />
      {own?.hasTrace && (
        <div class="tsp-row">
          <button class="tsp-button" onClick={() => reveal("Findings")}>
            Explore the bad iteration
          </button>
        </div>
      )}
      {own?.isCurrent && <InPython name="watch" kind="watch" />}
    </div>
  );
}

/** The section by itself, while the rest of the sidebar waits for a kernel that is training. */
export function TrainingMeanwhile({ host }: { host: Host }) {
  const feed = host.watches?.() ?? null;
  useUpdates(feed);
  const frame = feed?.frames[0];
  return frame ? (
    <section class="tsp-meanwhile" aria-label="Training">
      <WatchView frame={frame} contact="heard" jump={host.jump} />
    </section>
  ) : null;
}

/** A watch under its cell. It needs no kernel, so a saved notebook has it too. */
export function InlineWatch(props: { frame: WatchFrame; feed: WatchFeed; jump: Host["jump"] }) {
  useUpdates(props.feed);
  const frame = props.feed.after(props.frame);
  return (
    <div class="tsp-root tsp-inline" data-lm-suppress-shortcuts>
      <WatchView frame={frame} contact={props.feed.contact(frame)} jump={props.jump} />
    </div>
  );
}

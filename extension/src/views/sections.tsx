/** The sidebar's sections, in their order. */
import { ComponentChildren, FunctionComponent } from "preact";
import { State } from "../protocol";
import { ComparePanel } from "./compare";
import { useVerdicts } from "./context";
import { FindingsPanel } from "./findings";
import { HooksPanel } from "./hooks";
import { ModelPanel } from "./model";
import { Verdict } from "./parts/text";
import { ProfileHeading, ProfilePanel } from "./profile";
import { StepperPanel } from "./stepper";
import { StepsPanel } from "./steps";
import { TensorPanel } from "./tensor";
import { TrainingPanel, TrainingVerdict, useAnnouncedWatch } from "./training";

export interface Section {
  View: FunctionComponent;
  /** What its heading shows beside its name. */
  aside?: (state: State) => ComponentChildren;
  startsOpen?: boolean;
  /** It opens by itself whenever this becomes a new value other than null. It may use hooks. */
  opensFor?: (state: State) => unknown;
  /** It is not mounted while it is closed, so it asks nothing and forgets what was typed. */
  isLazy?: boolean;
  /** It can open in the main area too, by the command `tensorscope:NAME` in lower case. */
  hasTab?: boolean;
}

function LatestVerdict({ of }: { of: "trace" | "comparison" }) {
  return <Verdict badges={useVerdicts()[of]} />;
}

export type SectionName =
  | "Model"
  | "Hooks"
  | "Stepper"
  | "Findings"
  | "Steps"
  | "Tensor"
  | "Compare"
  | "Profile"
  | "Training";

export const SECTIONS: Record<SectionName, Section> = {
  Model: { View: ModelPanel, startsOpen: true, aside: ({ scope }) => scope?.name },
  Hooks: { View: HooksPanel, startsOpen: true, aside: ({ hooks }) => hooks.length || "" },
  Stepper: {
    View: StepperPanel,
    opensFor: (state) => (state.debugger?.done === false ? state.debugger.id : null),
  },
  Findings: { View: FindingsPanel, startsOpen: true, aside: () => <LatestVerdict of="trace" /> },
  Steps: {
    View: StepsPanel,
    startsOpen: true,
    hasTab: true,
    aside: ({ trace }) =>
      trace && [trace.steps.toLocaleString("en"), trace.time].filter(Boolean).join(" in "),
  },
  Tensor: { View: TensorPanel, isLazy: true, hasTab: true },
  Compare: { View: ComparePanel, aside: () => <LatestVerdict of="comparison" /> },
  Profile: { View: ProfilePanel, hasTab: true, aside: (state) => <ProfileHeading {...state} /> },
  Training: { View: TrainingPanel, aside: () => <TrainingVerdict />, opensFor: useAnnouncedWatch },
};

export const SECTION_NAMES = Object.keys(SECTIONS) as SectionName[];

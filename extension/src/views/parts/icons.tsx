/** Strokes on a 16 by 16 grid. A dot is a line of no length. */
const DRAWINGS = {
  resume: "M3.5 3v10M6.5 3l7 5-7 5z",
  reverse: "M12.5 3v10M9.5 3l-7 5 7 5z",
  step: "M2 8h8M7 4.5 10.5 8 7 11.5M13.5 7.5v1",
  back: "M14 8H6M9 4.5 5.5 8 9 11.5M2.5 7.5v1",
  next: "M2 8.5a6 6 0 0 1 11.5-1.5M14 3.5V7h-3.5M8 11.5v1",
  into: "M8 1.5v8M4.5 6.5 8 10l3.5-3.5M8 13v1",
  out: "M8 10V2M4.5 5 8 1.5 11.5 5M8 13v1",
  stop: "M4 4h8v8H4z",
  remove: "M4.5 4.5l7 7M11.5 4.5l-7 7",
  caret: "M6.5 4.5 10 8l-3.5 3.5",
  graph: "M5.5 1.5h5v3.5h-5zM1.5 11h5v3.5h-5zM9.5 11h5v3.5h-5zM8 5v3M4 11V8h8v3",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  expand: "M4.5 5.5 8 2l3.5 3.5M4.5 10.5 8 14l3.5-3.5",
  collapse: "M4.5 2.5 8 6l3.5-3.5M4.5 13.5 8 10l3.5 3.5",
  arithmetic: "M5 2.5H2.5v11H5M11 2.5h2.5v11H11M6 6l4 4M10 6l-4 4",
  save: "M8 2v8M4.5 7 8 10.5 11.5 7M3 13.5h10",
  page: "M3.5 1.5h6l3 3v10h-9zM6.5 7.5 5 9.5l1.5 2M9.5 7.5l1.5 2-1.5 2",
  left: "M9.5 4.5 6 8l3.5 3.5",
  right: "M6.5 4.5 10 8l-3.5 3.5",
};

type IconName = keyof typeof DRAWINGS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class={`tsp-icon tsp-icon-${name}`} viewBox="0 0 16 16" aria-hidden="true">
      <path d={DRAWINGS[name]} />
    </svg>
  );
}

interface IconButtonProps {
  icon: IconName;
  label: string;
  shortcut?: string;
  disabled?: boolean;
  pressed?: boolean;
  onClick: () => void;
}

/** A disabled one keeps the focus, or the keyboard's place would be lost at the end of a run. */
export function IconButton({ icon, label, shortcut, disabled, pressed, onClick }: IconButtonProps) {
  return (
    <button
      type="button"
      class="tsp-icon-button"
      aria-label={label}
      aria-keyshortcuts={shortcut}
      aria-disabled={disabled}
      aria-pressed={pressed}
      title={shortcut ? `${label} (${shortcut})` : label}
      onClick={() => disabled || onClick()}
    >
      <Icon name={icon} />
    </button>
  );
}

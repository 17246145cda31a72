import { ComponentChildren } from "preact";

interface FieldProps<Value> {
  label: string;
  value: Value;
  onChange: (value: Value) => void;
}

export function TextField(props: FieldProps<string> & { placeholder?: string }) {
  return (
    <input
      type="text"
      class="tsp-field tsp-mono"
      aria-label={props.label}
      placeholder={props.placeholder}
      value={props.value}
      spellcheck={false}
      autocomplete="off"
      onInput={(event) => props.onChange(event.currentTarget.value)}
    />
  );
}

export function Choice(props: FieldProps<string> & { children: ComponentChildren }) {
  return (
    <select
      class="tsp-field"
      aria-label={props.label}
      title={props.label}
      value={props.value}
      onChange={(event) => props.onChange(event.currentTarget.value)}
    >
      {props.children}
    </select>
  );
}

export function Check({ label, value, onChange }: FieldProps<boolean>) {
  return (
    <label class="tsp-check">
      <input
        type="checkbox"
        checked={value}
        onChange={(event) => onChange(event.currentTarget.checked)}
      />
      <span>{label}</span>
    </label>
  );
}

/** The second click of a double click. */
const isRepeat = (event: MouseEvent) => event.detail > 1;

/** A click handler for what a double click must not do twice. */
export function once(action: () => void): (event: MouseEvent) => void {
  return (event) => isRepeat(event) || action();
}

/** A row of fields that Enter submits. */
export function Form(props: { onSubmit: () => void; children: ComponentChildren }) {
  return (
    <form
      class="tsp-row"
      onClick={(event) =>
        isRepeat(event) && event.target instanceof HTMLButtonElement && event.preventDefault()
      }
      onSubmit={(event) => {
        event.preventDefault();
        props.onSubmit();
      }}
    >
      {props.children}
    </form>
  );
}

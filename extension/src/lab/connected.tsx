import { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { BUSY_DELAY } from "../service";
import { Host, KernelContext, useUpdates } from "../views/context";
import { Failure, Remark, WAITING } from "../views/parts/text";
import { Connection } from "./connection";

interface Props {
  connection: Connection;
  host: Host;
  children: ComponentChildren;
  /** What can be shown while the connection waits for a running cell. */
  meanwhile?: () => ComponentChildren;
}

/** Shows its children once the kernel can answer them, and otherwise says what is missing. */
export function Connected({ connection, host, children, meanwhile }: Props) {
  useUpdates(connection);
  const { service, status } = connection;
  const state = status === "ready" && service?.state;
  // In JupyterLab 4.4 to 4.6 a message to a subshell makes the kernel look idle while a cell runs.
  const isBusy =
    connection.kernel?.status === "busy" || status === "connecting" || !!service?.delay;
  return (
    <>
      {service && state ? (
        <KernelContext.Provider
          key={connection.kernel?.id}
          value={{ service, state, cells: connection.cells, ...host }}
        >
          {children}
        </KernelContext.Provider>
      ) : (
        <div class="tsp-unavailable" role="status">
          <Unavailable connection={connection} />
        </div>
      )}
      {status === "connecting" && meanwhile?.()}
      {isBusy && <Busy connection={connection} />}
    </>
  );
}

function Unavailable({ connection }: { connection: Connection }) {
  const { status, notebook } = connection;
  const failure = connection.service?.failure || connection.failure;
  if (status === "no notebook") return <Remark>Open a notebook to debug its models.</Remark>;
  if (status === "connecting") return <Remark>Loading Tensorscope into the kernel…</Remark>;
  if (status === "not python") return <Remark>Tensorscope needs a Python kernel.</Remark>;
  if (status === "no kernel") {
    return (
      <Remark>
        {notebook?.title.label} has no running kernel. Start one from the Kernel menu.
      </Remark>
    );
  }
  return (
    <>
      {failure.includes("No module named 'tensorscope'") ? (
        <Remark>
          Tensorscope is not installed in this kernel. Choose another kernel, or install it with{" "}
          <code>%pip install /path/to/tensorscope</code>.
        </Remark>
      ) : (
        <Failure text={failure} />
      )}
      <button class="tsp-button" onClick={() => connection.reconnect()}>
        Try again
      </button>
    </>
  );
}

function Busy({ connection }: { connection: Connection }) {
  const [isLong, setLong] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setLong(true), BUSY_DELAY);
    return () => clearTimeout(timer);
  }, []);
  const delay = connection.service?.delay;
  return isLong || delay ? (
    <div class="tsp-busy" role="status">
      <span>{delay === "waiting" ? WAITING : "The kernel is busy."}</span>
      <button class="tsp-link" onClick={() => void connection.kernel?.interrupt()}>
        Interrupt
      </button>
    </div>
  ) : null;
}

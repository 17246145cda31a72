/** The anywidget entry. */
import { render } from "preact";
import { Message } from "./protocol";
import { Service } from "./service";
import { Inline } from "./views/inline";

type Listener = (message: Message, buffers: DataView[]) => void;

interface Model {
  send(content: object): void;
  on(event: "msg:custom", listener: Listener): void;
  off(event: "msg:custom", listener: Listener): void;
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }) {
    const service = new Service((request) => model.send(request));
    const listener: Listener = (message, buffers) => service.receive(message, buffers);
    model.on("msg:custom", listener);
    void service.connect();
    render(<Inline service={service} />, el);
    return () => {
      model.off("msg:custom", listener);
      render(null, el);
    };
  },
};

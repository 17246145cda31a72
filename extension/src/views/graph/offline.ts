/** Answers the explorer's questions from `Explorer.everything()`, as the kernel would. */
import { BoxDetails, BoxMatches, DrawnBox, GraphRequests, Overview } from "../../protocol";
import { Ask } from "./host";

const MAX_MATCHES = 50;

type Answers = {
  [Question in keyof GraphRequests]: (
    params: GraphRequests[Question]["params"],
  ) => GraphRequests[Question]["result"];
};

export interface Everything {
  overview: Overview;
  levels: Record<string, DrawnBox[]>;
  details: Record<string, BoxDetails>;
  terms: Record<string, string[]>;
}

export function answersFrom({ overview, levels, details, terms }: Everything): Ask {
  const placesById = new Map<string, { box: DrawnBox; parent: string }>();
  for (const [parent, boxes] of Object.entries(levels)) {
    for (const box of boxes) placesById.set(box.id, { box, parent });
  }
  const pathTo = (id: string): string[] => {
    const place = placesById.get(id);
    return place ? [...pathTo(place.parent), id] : [];
  };
  const search = (text: string): BoxMatches => {
    const fits = globTest(/[*?]/.test(text) ? text : `*${text}*`);
    const found = Object.entries(terms).filter(([, own]) => text && own.some(fits));
    found.sort((a, b) => +b[1].includes(text) - +a[1].includes(text));
    const matches = found
      .slice(0, MAX_MATCHES)
      .map(([id]) => ({ ...placesById.get(id)!.box, name: details[id]!.name }));
    return { matches, total: found.length };
  };
  const answers: Answers = {
    overview: () => overview,
    levels: ({ ids }) => ({ levels: Object.fromEntries(ids.map((id) => [id, levels[id] ?? []])) }),
    details: ({ id }) => details[id]!,
    locate: ({ id }) => ({ path: pathTo(id ?? "") }),
    search: ({ text }) => search(text.trim().toLowerCase()),
  };
  return (question, params) => Promise.resolve(answers[question](params));
}

/** Each piece between stars is taken at its first place, so many stars cost no more than one. */
function globTest(glob: string): (term: string) => boolean {
  const pieces = glob
    .split("*")
    .map((piece) => piece.replace(/[\\^$.+()[\]{}|]/g, "\\$&").replaceAll("?", "."));
  const middle = pieces.slice(1, -1).map((piece, index) => `(?=(.*?${piece}))(?:\\${index + 1})`);
  const last = pieces.length > 1 ? `.*${pieces.at(-1)}` : "";
  const pattern = new RegExp(`^${pieces[0]}${middle.join("")}${last}$`, "su");
  return (term) => pattern.test(term);
}

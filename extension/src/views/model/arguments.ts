/** The arguments of a Python call, as they were typed. */

const TOKENS = /"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\p{L}\p{N}_]+|[^]/gu;

/** A comma inside brackets, a string or a lambda's parameters separates nothing. */
export function splitArguments(text: string): string[] {
  const parts = [""];
  let [depth, lambdas] = [0, 0];
  for (const [token] of text.matchAll(TOKENS)) {
    if (["(", "[", "{"].includes(token)) depth++;
    else if ([")", "]", "}"].includes(token)) depth--;
    else if (!depth && token === "lambda") lambdas++;
    else if (!depth && lambdas && token === ":") lambdas--;
    if (token === "," && !depth && !lambdas) parts.push("");
    else parts[parts.length - 1] += token;
  }
  return parts.map((part) => part.trim()).filter(Boolean);
}

/** Adds an argument or takes it out. Positional ones stay before those with a keyword. */
export function toggled(text: string, code: string): string {
  const given = splitArguments(text);
  const all = given.includes(code) ? given.filter((part) => part !== code) : [...given, code];
  const isKeyword = (part: string) => Number(/^(\*\*|[\p{L}\p{N}_]+\s*=(?!=))/u.test(part));
  return all.sort((a, b) => isKeyword(a) - isKeyword(b)).join(", ");
}

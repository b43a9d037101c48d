// The Markdown that models write, as DOM nodes. No text is ever parsed as HTML, and an image is only a link.

const MAX_DEPTH = 12; // of lists, quotes and emphasis. Deeper markers stay text
const FENCE = /^( {0,3})(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(?=\S)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const INLINE = /\\[!-/:-@[-`{-~]|`+|\*{1,3}|_{1,3}|~~|!?\[([^[\]\n]*)\]\(((?:[^\s()]|\([^\s()]*\)){1,2000})\)/g;
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const WORD = /[\p{L}\p{N}]/u;
const EMPHASIS = { "*": ["em"], "**": ["strong"], "***": ["em", "strong"], "~~": ["del"] };

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function element(tag, children = []) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return node;
}

// Each reader takes the lines and an index, and returns a node and the index after it.

function blocks(lines, depth) {
  const nodes = [];
  let at = 0;
  while (at < lines.length) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    const read = readerAt(lines, at, depth) ?? paragraph;
    const [node, next] = read(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && isTableRule(lines[at + 1] ?? "")) return table;
  return null;
}

function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}

function outdented(lines, width) {
  return lines.map((line) => line.slice(Math.min(width, indentOf(line))));
}

function paragraph(lines, at, depth) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index, depth));
  return [element("p", inline(lines.slice(at, end).join("\n").trim(), depth)), end];
}

function fenced(lines, at) {
  const [, indent, fence] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line)); // an answer that is still coming has not closed it yet
  const code = outdented(lines.slice(at + 1, end), indent.length).join("\n");
  return [element("pre", [element("code", [code])]), end + 1];
}

function heading(lines, at, depth) {
  const [marker, hashes] = HEADING.exec(lines[at]);
  return [element(`h${hashes.length}`, inline(lines[at].slice(marker.length), depth)), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = ITEM.exec(lines[at]);
  const node = element(start ? "ol" : "ul");
  if (start) node.start = Number(start);
  for (;;) {
    const item = ITEM.exec(lines[at] ?? "");
    if (!item || Boolean(item[2]) !== Boolean(start) || RULE.test(lines[at])) return [node, at];
    const width = item[0].length;
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const inner = [lines[at].slice(width), ...outdented(lines.slice(at + 1, end), width)];
    node.append(element("li", blocks(inner, depth + 1)));
    at = end;
  }
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTableRule(line) {
  return line.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at, depth) {
  const row = (line, tag) => element("tr", cellsOf(line).map((cell) => element(tag, inline(cell, depth))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", [row(lines[at], "th"), ...body]), end];
}

function inline(text, depth) {
  const nodes = [];
  const unclosed = new Set(); // markers that close nowhere later, so that each is searched for once
  const markers = new RegExp(INLINE);
  let taken = 0;
  for (let found = markers.exec(text); found; found = markers.exec(text)) {
    const span = spanAt(text, found, depth, unclosed);
    if (!span) continue;
    const [node, end] = span;
    nodes.push(text.slice(taken, found.index), node);
    taken = end;
    markers.lastIndex = end;
  }
  nodes.push(text.slice(taken));
  return nodes;
}

/** The node that a marker opens and where it ends, or null if the marker is only text. */
function spanAt(text, found, depth, unclosed) {
  const [marker, label, target] = found;
  const start = found.index + marker.length;
  if (marker[0] === "\\") return [marker[1], start];
  if (target !== undefined) return SAFE_LINK.test(target) ? [link(label || target, target, depth), start] : null;

  const isCode = marker[0] === "`";
  if (unclosed.has(marker) || (!isCode && (depth >= MAX_DEPTH || !canOpen(text, found.index, marker)))) return null;
  const end = closerOf(text, start, marker, isCode);
  if (end < 0) {
    unclosed.add(marker);
    return null;
  }
  const inner = text.slice(start, end);
  if (isCode) return [element("code", [inner]), end + marker.length];
  const tags = EMPHASIS[marker.replaceAll("_", "*")];
  const [node] = tags.reduce((children, tag) => [element(tag, children)], inline(inner, depth + 1));
  return [node, end + marker.length];
}

function link(label, target, depth) {
  const node = element("a", inline(label, depth + 1));
  node.href = target;
  node.title = target;
  node.target = "_blank";
  node.rel = "noopener noreferrer";
  return node;
}

// Emphasis starts and ends at the edge of a word, so that snake_case and 2*3*4 stay as they are.

function canOpen(text, at, marker) {
  const touchesWord = marker !== "**" && WORD.test(text[at - 1] ?? "");
  return !touchesWord && /\S/.test(text[at + marker.length] ?? "");
}

function canClose(text, at, marker) {
  const touchesWord = marker !== "**" && WORD.test(text[at + marker.length] ?? "");
  return !touchesWord && /\S/.test(text[at - 1]);
}

function closerOf(text, start, marker, isCode) {
  for (let at = text.indexOf(marker, start); at >= 0; at = text.indexOf(marker, at + 1)) {
    const whole = text[at - 1] !== marker[0] && text[at + marker.length] !== marker[0];
    if (whole && (isCode || canClose(text, at, marker))) return at;
  }
  return -1;
}

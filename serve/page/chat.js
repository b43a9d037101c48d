// The conversation and its controls.

import { ApiError, chatChunks, modelName } from "./client.js";
import { hasImages, offerImage, picture, takeImages } from "./images.js";
import { markdown } from "./markdown.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const PAINT_EVERY = 50; // milliseconds

const byId = (id) => document.getElementById(id);
const log = byId("log");
const scroller = byId("scroller");
const promptBox = byId("prompt");
const dialog = byId("settings");
const fields = dialog.querySelector("form").elements;

let turns = []; // each has a `message` for the server and a `node` on the page
let running = null; // the AbortController of the answer that is being written

class Answer {
  message = { role: "assistant", content: "", reasoning_content: "" };
  node = byId("answer").content.firstElementChild.cloneNode(true);
  #asked = performance.now();
  #first = null;
  #last = null;
  #usage = null;
  #cutOff = false;
  #timer = null;

  constructor() {
    this.node.ariaBusy = "true";
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  take(chunk) {
    const [choice] = chunk.choices;
    this.#usage = chunk.usage ?? this.#usage;
    this.#cutOff ||= choice?.finish_reason === "length";
    this.message.content += choice?.delta.content ?? "";
    this.message.reasoning_content += choice?.delta.reasoning_content ?? "";
    if (this.isEmpty) return;
    this.#last = performance.now();
    this.#first ??= this.#last;
    this.#timer ??= setTimeout(() => following(() => this.#paint()), PAINT_EVERY);
  }

  end(stopped) {
    clearTimeout(this.#timer);
    this.#paint();
    this.node.ariaBusy = "false";
    const notes = [];
    if (stopped) notes.push("Stopped.");
    if (this.#cutOff) notes.push("Cut off at the limit of tokens.");
    if (this.#usage && this.#first !== null) notes.push(this.#speed());
    this.node.querySelector(".note").textContent = notes.join(" ");
  }

  #speed() {
    const tokens = this.#usage.completion_tokens;
    const wait = `${tokens} tokens, the first after ${((this.#first - this.#asked) / 1000).toFixed(2)} s`;
    const seconds = (this.#last - this.#first) / 1000;
    return tokens > 1 && seconds > 0 ? `${wait}, then ${((tokens - 1) / seconds).toFixed(1)} a second.` : `${wait}.`;
  }

  #paint() {
    this.#timer = null;
    this.node.querySelector("details").hidden = !this.message.reasoning_content.trim();
    this.node.querySelector(".thought").textContent = this.message.reasoning_content.trim();
    replaceChanged(this.node.querySelector(".text"), markdown(this.message.content));
  }
}

class Question {
  node = Object.assign(document.createElement("article"), { className: "user", ariaLabel: "You" });
  text = "";
  images = []; // data URLs

  get message() {
    if (this.images.length === 0) return { role: "user", content: this.text };
    const content = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (this.text) content.push({ type: "text", text: this.text });
    return { role: "user", content };
  }

  extend(text, images) {
    this.text = [this.text, text].filter(Boolean).join("\n\n");
    this.images.push(...images);
    this.node.replaceChildren(...this.images.map(picture), this.text);
  }
}

/** A refused image would spoil every later request, so its message goes back to be edited. */
function withdrawImages() {
  const last = turns.at(-1);
  if (!(last instanceof Question && last.images.length)) return;
  remove(last);
  promptBox.value = [last.text, promptBox.value].filter(Boolean).join("\n\n");
  last.images.forEach(offerImage);
}

/** Finished blocks stay in place, and so does the reader's selection in them. */
function replaceChanged(parent, nodes) {
  const old = [...parent.children];
  let same = 0;
  while (same < old.length && old[same].isEqualNode(nodes[same] ?? null)) same += 1;
  for (const node of old.slice(same)) node.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function add(turn) {
  turns.push(turn);
  log.append(turn.node);
  scroller.scrollTop = scroller.scrollHeight;
}

function remove(turn) {
  turns = turns.filter((other) => other !== turn);
  turn.node.remove();
}

function showState() {
  byId("send").textContent = running ? "Stop" : "Send";
  byId("retry").disabled = running !== null || turns.length === 0;
}

function showError(error) {
  if (error.status === 401) {
    byId("key-error").textContent = fields.key.value ? "The server refused this key." : "This server needs an API key.";
    dialog.showModal();
    fields.key.focus();
  } else {
    byId("error").textContent = error instanceof ApiError ? error.message : `The request failed: ${error.message}`;
  }
}

function requestBody() {
  const messages = turns.map(({ message }) => ({ ...message, reasoning_content: message.reasoning_content || undefined }));
  if (fields.system.value.trim()) messages.unshift({ role: "system", content: fields.system.value });
  const body = { messages, reasoning_effort: fields.reasoning_effort.value || undefined };
  for (const name of NUMBERS) {
    if (fields[name].value !== "") body[name] = fields[name].valueAsNumber;
  }
  return body;
}

async function ask() {
  const body = requestBody();
  const answer = new Answer();
  const controller = new AbortController();
  running = controller;
  byId("error").textContent = "";
  add(answer);
  showState();
  try {
    for await (const chunk of chatChunks(body, fields.key.value.trim(), controller.signal)) answer.take(chunk);
  } catch (error) {
    if (!controller.signal.aborted) following(() => showError(error));
    if (answer.isEmpty) remove(answer);
    if (error.status === 400 || error.status === 413) withdrawImages();
  }
  following(() => answer.end(controller.signal.aborted));
  running = null;
  showState();
}

function send() {
  const content = promptBox.value;
  if (running || !(content.trim() || hasImages())) return;
  promptBox.value = "";
  // A question that got no answer is added to, since many templates refuse two user messages in a row.
  const question = turns.at(-1) instanceof Question ? turns.at(-1) : new Question();
  question.extend(content, takeImages());
  if (question !== turns.at(-1)) add(question);
  ask();
}

async function showModel() {
  try {
    byId("model").textContent = await modelName(fields.key.value.trim());
  } catch (error) {
    showError(error);
  }
}

/** The key is kept only until the tab closes. */
function storeOf(field) {
  return field === fields.key ? sessionStorage : localStorage;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});

promptBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !dialog.open) running?.abort();
});

byId("retry").addEventListener("click", () => {
  if (turns.at(-1) instanceof Answer) remove(turns.at(-1));
  promptBox.focus();
  ask();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  log.replaceChildren();
  byId("error").textContent = "";
  showState();
  promptBox.focus();
});

byId("open-settings").addEventListener("click", () => dialog.showModal());

dialog.querySelector("form").addEventListener("submit", () => {
  byId("key-error").textContent = "";
  showModel();
});

for (const field of dialog.querySelectorAll("[name]")) {
  const name = `specloom.${field.name}`;
  field.value = storeOf(field).getItem(name) ?? "";
  field.addEventListener("input", () => storeOf(field).setItem(name, field.value));
}
showModel();

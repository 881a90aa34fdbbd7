// Prompts and model output only ever enter the page as text nodes.
const $ = (id) => document.getElementById(id);
const sliders = [...document.querySelectorAll("#sliders input")];

/** What the user typed, and the tokens after it. Each token knows the step that it came from. */
let given = $("prompt").value;
let tokens = [];
let selected = null;
let running = null;
let explaining = null;
let model = null;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
const textUpTo = (count) => given + tokens.slice(0, count).map((token) => token.text).join("");
const shellWord = (word) => (/^[\w./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const activeSliders = () => sliders.filter((slider) => slider.value !== slider.dataset.off);
const sampling = () => Object.fromEntries(activeSliders().map((slider) => [slider.id, Number(slider.value)]));

async function call(path, body, signal) {
  const headers = { "content-type": "application/json", authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error("This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  $("error").hidden = true;
  return response;
}

function report(error) {
  if (error.name !== "AbortError") Object.assign($("error"), { textContent: error.message, hidden: false });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", part; !(part = await reader.read()).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

/** Continues the text as it stands. */
async function generate() {
  running?.abort();
  const run = (running = new AbortController());
  const [prompt, settings, ids, start] = [textUpTo(tokens.length), sampling(), [], performance.now()];
  const seed = $("seed").value ? Number($("seed").value) : null;
  $("go").textContent = "Stop";
  try {
    const limit = Number($("max_tokens").value);
    const body = { prompt, ...settings, seed, max_tokens: limit, logprobs: 0, stream: true };
    for await (const choice of chunks(await call("v1/completions", body, run.signal))) {
      if (run.signal.aborted) break;
      for (const id of choice.token_ids) {
        const probability = Math.exp(choice.logprobs.token_logprobs[0]);
        addToken({ id, text: choice.text, probability, step: { prompt, token_ids: [...ids] } });
        ids.push(id);
      }
      showCommand(prompt, { ...settings, max_new_tokens: ids.length, seed: choice.seed });
    }
    const speed = Math.round((1000 * ids.length) / (performance.now() - start));
    $("status").textContent = `${ids.length} tokens at ${speed} a second. Click one, or use the arrow keys, to see what else it could have been.`;
  } catch (error) {
    report(error);
  }
  if (running !== run) return;
  running = null;
  $("go").textContent = "Generate";
  explain();
}

function showCommand(prompt, settings) {
  const words = ["generate", "--prompt", prompt];
  for (const [name, value] of Object.entries(settings)) words.push(`--${name.replaceAll("_", "-")}`, String(value));
  if (model && model.id !== "openai-community/gpt2") words.push("--model", model.id);
  if (model && model.revision !== "main") words.push("--revision", model.revision);
  if (model && model.precision !== 16) words.push("--precision", String(model.precision));
  $("command").textContent = words.map(shellWord).join(" ");
  $("replay").hidden = false;
}

function addToken(token) {
  const index = tokens.length;
  const [, space, word] = token.text.match(/^( (?=\S))?(.*)$/s);
  token.node = element("span", "token", space ?? "", element("span", "word", word));
  token.node.classList.toggle("chosen", token.probability === undefined);
  token.node.classList.toggle("break", token.text.startsWith("\n"));
  token.node.style.setProperty("--shade", `${Math.min(100, -9 * Math.log2(token.probability ?? 1))}%`);
  token.node.title = token.probability === undefined ? "your choice" : `the model gave this ${percent(token.probability)}`;
  Object.assign(token.node, { role: "option", tabIndex: index === 0 ? 0 : -1, onclick: () => select(index) });
  tokens.push(token);
  $("text").append(token.node);
}

/** Keeps the first `count` tokens. */
function cutBack(count) {
  running?.abort();
  tokens = tokens.slice(0, count);
  $("text").replaceChildren(element("span", "given", given), ...tokens.map((token) => token.node));
  $("replay").hidden = true;
  mark(null);
}

function mark(index) {
  selected = index;
  tokens.forEach(({ node }, at) => Object.assign(node, { ariaSelected: at === index, tabIndex: at === (index ?? 0) ? 0 : -1 }));
}

function select(index) {
  mark(index);
  tokens[index].node.focus();
  explain();
}

/** Shows the distribution at the selected token, or after the whole text. */
async function explain() {
  explaining?.abort();
  explaining = new AbortController();
  const position = selected ?? tokens.length;
  const before = textUpTo(position);
  const step = tokens[position]?.step ?? { prompt: before, token_ids: [] };
  try {
    const body = { ...step, ...sampling(), truncate_prompt: true };
    const trace = await (await call("explain", body, explaining.signal)).json();
    $("context").textContent = (before.length > 44 ? `…${before.slice(-44)}` : before).replaceAll("\n", "↵") || "(nothing)";
    showDistribution(trace, position, step);
  } catch (error) {
    report(error);
  }
}

function showDistribution({ rows, rest, kept, kept_mass, entropy }, position, step) {
  const longest = Math.max(rows[0].probability, rest.probability);
  const line = (name, { probability, renormalised }, cut) => {
    const bar = element("span", "bar");
    bar.style.width = `${(100 * probability) / longest}%`;
    const cells = [name, percent(probability), cut ?? percent(renormalised)].map((text) => element("span", "", text));
    return element("button", cut ? "row cut" : "row", cells[0], bar, ...cells.slice(1));
  };
  const buttons = rows.map((row) => {
    const button = line(visible(row.token), row, row.removed_by?.replace("_", "-"));
    button.classList.toggle("current", row.id === tokens[position]?.id);
    // Part of a character cannot end a prompt.
    button.disabled = row.token.startsWith("bytes:") || row.removed_by === "ban";
    return Object.assign(button, { title: "Continue from this token", onclick: () => continueFrom(row, position, step) });
  });
  const others = line(`${rest.tokens.toLocaleString("en")} more`, rest, rest.kept ? null : "cut");
  others.classList.add("rest");
  others.disabled = true;
  $("rows").replaceChildren(...buttons, others);
  const stay = kept === 1 ? "1 token stays" : `${kept.toLocaleString("en")} tokens stay`;
  $("summary").textContent = `${stay}, with ${percent(kept_mass)} of the probability. Entropy ${entropy.toFixed(1)} bits. Pick a token to continue from it.`;
}

function continueFrom(row, position, step) {
  cutBack(position);
  // After a prompt that ends in a space, the first token brings that space along.
  const healed = step.token_ids.length === 0 && step.prompt.endsWith(" ") && row.token.startsWith(" ");
  addToken({ id: row.id, text: row.token.slice(healed ? 1 : 0), step });
  mark(position);
  tokens[position].node.focus();
  generate();
}

function startOver() {
  given = $("prompt").value;
  cutBack(0);
}

async function connect() {
  try {
    [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id;
    await explain();
  } catch (error) {
    report(error);
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  startOver();
  generate();
};
$("prompt").oninput = () => {
  startOver();
  explain();
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
$("text").onkeydown = (event) => {
  const at = tokens.findIndex(({ node }) => node === document.activeElement);
  const target = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1, Enter: at, " ": at }[event.key];
  if (!tokens[target]) return;
  event.preventDefault();
  select(target);
};
$("copy").onclick = () => {
  getSelection().selectAllChildren($("command"));
  navigator.clipboard?.writeText($("command").textContent).catch(report);
};
$("key").onchange = connect;
for (const slider of sliders) {
  const label = () => (slider.nextElementSibling.value = slider.value === slider.dataset.off ? "off" : slider.value);
  slider.oninput = () => {
    label();
    explain();
  };
  label();
}
startOver();
connect();

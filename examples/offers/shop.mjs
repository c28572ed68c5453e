// A shop that shows each visitor one of three offers. It needs Node 18 or later, and no dependency.
//   node shop.mjs history                 prints a year of its old rule's decisions, as CSV
//   node shop.mjs visits [HOST:PORT] [N]  asks a server for N visitors' offers, and reports the sales
const [mode, address = "127.0.0.1:50080", visits = "6000"] = process.argv.slice(2);
const OFFERS = ["coupon", "gift", "shipping"];
const pick = (items) => items[Math.floor(Math.random() * items.length)];
const newVisitor = () => ({ device: pick(["desktop", "phone"]), basket: Math.round(10 + 90 * Math.random()) });

// What the shop does not know.
function buys({ device, basket }, offer) {
  const favourite = device === "phone" ? "coupon" : basket > 50 ? "gift" : "shipping";
  return Math.random() < (offer === favourite ? 0.3 : 0.08);
}

// The old rule offers free shipping, but picks at random for 30% of the visitors.
function history(rows = 20_000) {
  console.log("time,device,basket,offer,propensity,sale");
  for (let row = 0; row < rows; row++) {
    const time = new Date(Date.now() - 365 * 86_400_000 * (1 - row / rows)).toISOString();
    const visitor = newVisitor();
    const offer = Math.random() < 0.3 ? pick(OFFERS) : "shipping";
    const propensity = offer === "shipping" ? 0.8 : 0.1;
    console.log([time, visitor.device, visitor.basket, offer, propensity, Number(buys(visitor, offer))].join());
  }
}

async function call(path, body) {
  const post = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(`http://${address}/v1/policies/offers${path}`, body && post);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

async function serveVisitors() {
  // The server takes and gives numbers, and says which text each stands for.
  const { policy } = await call("");
  const devices = policy.categories.find(({ column }) => column === "device").texts;
  let sales = 0;
  async function visit(customer) {
    const visitor = newVisitor();
    const observation = { device: devices.indexOf(visitor.device), basket: visitor.basket };
    // The id names the decision. The key keeps a customer on one side of the A/B test.
    const episode_id = crypto.randomUUID();
    const { action } = await call("/sample", { observation, episode_id, step: 0, episode_key: customer });
    if (!buys(visitor, policy.action_names[action])) return;
    sales++;
    await call("/reward", { episode_id, step: 0, reward: 1 });
  }
  for (let first = 0; first < Number(visits); first += 10) {
    const pause = new Promise((resolve) => setTimeout(resolve, 15));
    await Promise.all([pause, ...Array.from({ length: 10 }, (_, n) => visit(`customer-${first + n}`))]);
  }
  console.log(`${visits} visits, ${sales} sales`);
}

if (mode === "history") history();
else await serveVisitors();

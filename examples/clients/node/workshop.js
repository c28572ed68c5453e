// Asks for Dict actions under a mask, for the task in examples/workshop.py:  npm install && node workshop.js [HOST:PORT]
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../../proto/actserve/v1/policy.proto", import.meta.url));
const { PolicyService } = grpc.loadPackageDefinition(loadSync(proto)).actserve.v1;
const client = new PolicyService(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());
const predict = promisify(client.PredictAction).bind(client);

const GRADES = [0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95];
const pieces = GRADES.flatMap((hardness) => GRADES.map((thickness) => [hardness, thickness]));
let rightTools = 0;
let rightCoolants = 0;
let feedErrors = 0;
for (const [i, [hardness, thickness]] of pieces.entries()) {
  const free = [0, 1, 2].map((tool) => tool !== i % 3);
  // The mask has the discrete parts in the order of the action space: the coolant's two choices, then the tools.
  const mask = [true, true, ...free];
  const request = { policy: "workshop-ppo", observation: { array: { values: [hardness, thickness] } }, mask };
  const { action } = await predict(request, { deadline: Date.now() + 10_000 });
  const { tool, cut } = action.dict.entries;
  const [feed, coolant] = cut.tuple.items;
  rightTools += tool.discrete === free.lastIndexOf(true);
  rightCoolants += coolant.discrete === Number(hardness > 0.5);
  feedErrors += Math.abs(feed.array.values[0] - (1.5 - thickness));
}
client.close();
console.log(JSON.stringify({ pieces: pieces.length, rightTools, rightCoolants, feedError: feedErrors / pieces.length }));

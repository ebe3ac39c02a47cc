"""What a run is billed: the prompt cache, and a limit under parallel workers."""

from fleetd_client import Client
from tests.benchmarks.rig import bench, table
from tests.benchmarks.standin import job

LIMIT, WORKERS = 50_000, 8
HEIRS, INHERITED_BYTES = 6, 120_000


def billed(api, action):
    before = api.bill(first_byte=0.05)
    action()
    after = api.bill()
    return {key: after[key] - before[key] for key in ("input", "written", "read", "tokens")}


def cache_share(rig, heir_steps, fuel):
    """The trunk reads its 30,000 tokens in ten steps. At fuel 1 the heirs' tools differ, so their prefix is new."""
    (rig.work / "part.txt").write_text(f"{heir_steps} {fuel} {'x' * 111}\n" * (INHERITED_BYTES // 10 // 123))
    prompt = job(11, tool=("read", {"file_path": "part.txt"}), heirs=HEIRS, heir_job=job(heir_steps))
    bill = billed(rig.api, lambda: rig.run(prompt, limits={"fuel": fuel, "max_concurrent": HEIRS}))
    return f"{bill['read'] / (bill['input'] + bill['written'] + bill['read']):.1%}"


def until_paused(rig):
    limits = {"max_tree_tokens": LIMIT, "max_concurrent": WORKERS}
    guest = rig.client.guest(cwd=str(rig.work), limits=limits)
    for _ in range(WORKERS):
        Client(guest.socket).spawn(job(100))
    assert rig.client.wait(guest.id).state == "paused"


def run(api):
    with bench(api) as rig:
        shares = [[steps, cache_share(rig, steps, 3), cache_share(rig, steps, 1)] for steps in (1, 3, 5, 10)]
        title = "Input served from the cache, when six mnemon children inherit 30,000 tokens"
        table(title, ["Steps of each child", "Same tools as the parent", "Children out of fuel"], shares)
        bills = {
            "fleetd": billed(api, lambda: until_paused(rig)),
            "pydantic-ai": billed(
                api, lambda: rig.peer("pydantic-ai, tuned", prompt=job(100), agents=WORKERS, limit=LIMIT)
            ),
        }
        rows = [[name, f"{bill['tokens']:,}", f"{bill['tokens'] / LIMIT:.0%}"] for name, bill in bills.items()]
        table("A limit of 50,000 tokens under 8 parallel workers", ["Runner", "Tokens billed", "Of the limit"], rows)

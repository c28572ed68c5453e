"""The list of commands, and the one place where a failure becomes a message and an exit status."""

import gc
import sys
from collections.abc import Sequence

import cyclopts

# Each is `actserve_cli.commands.MODULE:FUNCTION`. The help is repeated here so that --help imports none of them.
COMMANDS = {
    "demo": ("demo:demo", "Train, serve and evaluate three small policies."),
    "check": ("check:check", "Say whether an environment is fit to train and score on."),
    "train": ("train:app", "Train a policy and publish it to the store."),
    "sweep": ("sweep:sweep", "Search settings over several seeds, and publish the winner."),
    "import": ("importing:import_policy", "Publish a policy that was trained elsewhere."),
    "export": ("export:export", "Write a policy as one ONNX file that needs no server."),
    "serve": ("serve:serve", "Serve the store's policies."),
    "eval": ("evaluate:evaluate", "Score policies by playing episodes."),
    "compare": ("compare:compare", "Say whether one policy is better than another."),
    "estimate": ("estimate:estimate", "Estimate a version's return from a log, without serving it."),
    "promote": ("release:promote", "Make a version live, if it is no worse than the live one."),
    "canary": ("release:canary", "Send a share of episodes to a version."),
    "rollback": ("release:rollback", "End a canary, or go back to the version that was live before."),
    "watch": ("watch:watch", "Judge each canary as its traffic arrives, and withdraw or promote it."),
    "rewards": ("rewards:rewards", "Show or set what a policy's logged rewards mean."),
    "decisions": ("decisions:decisions", "List logged decisions, or replay them on another version."),
    "log": ("log:app", "Import history into a decision log, merge its files, or erase from it."),
    "copy": ("stores:copy", "Copy policies from one store to another."),
    "prune": ("stores:prune", "Delete a policy's old versions."),
    "list": ("catalogue:list_policies", "List the policies of a store or a server."),
    "show": ("catalogue:show", "Describe one policy."),
    "health": ("health:health", "Ask whether a server is ready."),
}


def _version() -> str:
    from importlib.metadata import version

    return version("actserve")


def _app() -> cyclopts.App:
    app = cyclopts.App(
        name="actserve",
        help="Train reinforcement-learning policies, and serve their actions over gRPC.",
        help_format="plaintext",
        version=_version,
        config=cyclopts.config.Env("ACTSERVE_", command=False, show=False),
        default_parameter=cyclopts.Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"actserve_cli.commands.{target}", name=name, help=summary, sort_key=order)
    return app


def run() -> int:
    """The process's entry point. Untuned, the garbage collector takes a quarter of a short training command."""
    gc.set_threshold(20_000)  # at Python's 700, importing torch sets off several full collections
    try:
        return main()
    finally:
        gc.freeze()  # skips the collection at exit, which would walk every library's objects


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 failed, 2 wrong call or input, 3 below a threshold or gate."""
    try:
        return int(_app()(arguments, exit_on_error=False, print_error=False) or 0)
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except cyclopts.CycloptsError as error:
        return _fail(str(error), 2)
    except BrokenPipeError:  # the reader of a pipe, such as head, has seen enough
        sys.stdout = None
        return 1
    except Exception as error:
        from actserve_policy.errors import ActserveError, Incompatible, InvalidInput, NotFound

        if not isinstance(error, ActserveError | OSError):
            raise
        if isinstance(error, Incompatible):
            return _fail(str(error), 3)
        return _fail(str(error), 2 if isinstance(error, InvalidInput | NotFound) else 1)


def _fail(message: str, status: int) -> int:
    from actserve_cli.terminal import error_line

    print(error_line(message), file=sys.stderr)
    return status

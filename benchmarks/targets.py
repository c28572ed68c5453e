"""How every benchmark prints a figure."""


def report(what, figure, target=None, met=True):
    print(f"{what}: {figure}" + (f" (target {target}: {'met' if met else 'MISSED'})" if target else ""), flush=True)

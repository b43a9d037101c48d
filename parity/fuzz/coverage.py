"""What a run of the fuzzer covered, for its report."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from specloom.errors import did_you_mean
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space
from specloom.parity.fuzz.campaign import Campaign
from specloom.parity.locate.divergence import quoted
from specloom.parity.reports import FuzzReport, UnreachedBranch
from specloom.registry.language.editing import at

# transformers ignores a checkpoint's MTP head, and does not write GGUF.
_NO_COUNTERPART = (("draft",), ("weights", "gguf"))

_log = logging.getLogger("specloom.fuzz")


def add_coverage(report: FuzzReport, campaign: Campaign) -> None:
    steering = campaign.steering
    branches = steering.outline.branches
    report.compared = len(campaign.compared)
    report.steered = campaign.steered
    report.set_aside = dict(campaign.set_aside)
    report.set_aside_examples = campaign.first_set_aside
    report.redrawn = dict(campaign.redrawn)
    report.allowed = dict(campaign.allowed)
    report.fields = _statuses(campaign.space, campaign.compared)
    report.reached = {name: steering.counts[name] for name in branches if steering.counts[name]}
    for name, why in steering.unreached.items():
        report.unreached[name] = UnreachedBranch(why.reason, str(branches[name].where), why.settled)
    report.not_covered = [".".join(path) for path in _NO_COUNTERPART if at(campaign.space.spec.tree, path)]
    for name, where in steering.declared_here.items():
        if name not in branches:
            _log.warning('%s: the spec has no branch "%s".%s', where, name, did_you_mean(name, branches))


def unproved_lines(campaign: Campaign) -> list[str]:
    steering = campaign.steering
    places = {steering.outline.branches[name].where for name, why in steering.unreached.items() if why.unproved}
    return [quoted(where) for where in sorted(places)]


def _statuses(space: Space, cases: Sequence[Case]) -> dict[str, str]:
    """By config key: exercised, refused, inert or unvaried."""
    roles: dict[str, str] = {key: domain.role for key, domain in space.domains.items()}
    roles |= dict.fromkeys(space.rope_keys, "read")
    seen: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        given = space.flatten(case.config)
        read = space.blueprint(case.config).scope.values
        for key, role in roles.items():
            if key in read:
                seen[key].add(repr(read[key]))
            elif key in given and role == "unread":
                seen[key] |= {repr(given[key]), repr(space.fields.by_key[key].default)}
    statuses = {}
    for key, role in sorted(roles.items()):
        if role == "fixed":
            statuses[key] = "refused"
        elif len(seen[key]) <= 1:
            statuses[key] = "unvaried"
        else:
            statuses[key] = "exercised" if role == "read" else "inert"
    return statuses

"""A party's account of its differential privacy, which its folder keeps across attempts at a job."""

from functools import partial

from oxteam.errors import UserError
from oxteam.federate import privacy
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import derive
from oxteam.federate.party.folder import PartyFolder
from oxteam.federate.party.options import Refusal


def open_budget(job: FederationJob, folder: PartyFolder, noise_key: bytes, tasks: int) -> privacy.PrivacyBudget:
    """Call before any histogram is made. It refuses a job that, with the earlier histograms, would overspend."""
    multiplier = privacy.histogram_noise(job)
    release = derive(noise_key, repr(multiplier)).hex()[:16]  # the same rows with the same noise tell nothing new
    earlier = [noise for name, noise in folder.releases.items() if name != release]
    try:
        rounds = job.rounds or privacy.DEFAULT_ROUNDS
        budget = privacy.PrivacyBudget(job, rounds, tasks, folder.spent, partial(folder.record, "spent"), earlier)
    except UserError as error:
        raise Refusal(str(error)) from None
    folder.record("releases", folder.releases | {release: multiplier})
    return budget

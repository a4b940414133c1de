"""Studies across sites: descriptions, regression, survival and trees, from sums alone."""

from importlib.util import find_spec

from fedcore.errors import MissingExtra

if find_spec("scipy") is None:
    raise MissingExtra.of("A study", "analytics")

from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.cox import Cox
from fedcore.analytics.describe import Describe
from fedcore.analytics.evaluation.job import Evaluate
from fedcore.analytics.glm import GLM
from fedcore.analytics.kaplan_meier import KaplanMeier
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.results import StudyResult
from fedcore.analytics.site import StudySite
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.study import Study
from fedcore.analytics.trees.boosting import BoostedTrees
from fedcore.analytics.trees.ensemble import TreeEnsemble

__all__ = [
    "GLM",
    "Analysis",
    "BoostedTrees",
    "Consortium",
    "Cox",
    "Describe",
    "Evaluate",
    "KaplanMeier",
    "NotEstimable",
    "SiteTable",
    "Study",
    "StudyResult",
    "StudySite",
    "TreeEnsemble",
    "query",
]

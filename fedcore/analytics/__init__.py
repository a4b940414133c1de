"""Studies across sites: descriptive tables, regression, survival curves and boosted trees.

A `Study` runs one job on tables that stay at their sites. The sites send sums, and the result is
the one that the pooled rows would give. This needs the `analytics` extra, and `plots` for pictures.
"""

from importlib.util import find_spec

from fedcore.errors import MissingExtra

if find_spec("scipy") is None:
    raise MissingExtra.of("A study", "analytics")

from fedcore.analytics.analysis import Analysis, query
from fedcore.analytics.consortium import Consortium
from fedcore.analytics.cox import Cox, CoxFit
from fedcore.analytics.describe import Describe
from fedcore.analytics.evaluation.job import Evaluate
from fedcore.analytics.evaluation.performance import ClassPerformance, Performance
from fedcore.analytics.glm import GLM, GLMFit
from fedcore.analytics.kaplan_meier import KaplanMeier, SurvivalCurve, SurvivalFit
from fedcore.analytics.newton import NotEstimable
from fedcore.analytics.regression import RegressionFit
from fedcore.analytics.results import StudyResult
from fedcore.analytics.site import StudySite
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.study import Study, StudyRun
from fedcore.analytics.table_one import ColumnSummary, Description
from fedcore.analytics.trees.boosting import BoostedTrees, TreesFit
from fedcore.analytics.trees.ensemble import TreeEnsemble

__all__ = [
    "GLM",
    "Analysis",
    "BoostedTrees",
    "ClassPerformance",
    "ColumnSummary",
    "Consortium",
    "Cox",
    "CoxFit",
    "Describe",
    "Description",
    "Evaluate",
    "GLMFit",
    "KaplanMeier",
    "NotEstimable",
    "Performance",
    "RegressionFit",
    "SiteTable",
    "Study",
    "StudyResult",
    "StudyRun",
    "StudySite",
    "SurvivalCurve",
    "SurvivalFit",
    "TreeEnsemble",
    "TreesFit",
    "query",
]

"""A score for a network from its graph alone, and a learner that corrects it with results already known."""

from gramian.workflows.forecasting.learning import Estimate, learn
from gramian.workflows.forecasting.model import LOWEST, MODEL_VERSION
from gramian.workflows.forecasting.score import Forecast, forecast

__all__ = ["LOWEST", "MODEL_VERSION", "Estimate", "Forecast", "forecast", "learn"]

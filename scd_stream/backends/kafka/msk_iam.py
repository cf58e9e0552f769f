"""Amazon MSK's IAM login, which is SASL/OAUTHBEARER with a token from AWS's signer library."""

import logging
import os
import re
import threading
import time
from functools import cache
from typing import Any

from scd_stream.errors import OutageError, UsageError

log = logging.getLogger(__name__)
_MECHANISM = "AWS_MSK_IAM"
_MECHANISM_KEYS = ("sasl.mechanism", "sasl.mechanisms")
_REGION_IN_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")
_TOKEN_REUSE_SECONDS = 60


class TokenProvider:
    """Serves all clients of a process, so that they do not each query STS or the instance metadata service."""

    def __init__(self, region: str) -> None:
        try:
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        except ImportError:
            raise UsageError(f'kafka: {_MECHANISM} needs AWS\'s signer. Run: pip install "scd-stream[msk]"') from None
        self._signer, self._region = MSKAuthTokenProvider, region
        self._lock = threading.Lock()
        self._token, self._expires_at, self._refresh_at = "", 0.0, 0.0

    def get_token(self, _oauth_config: str | None = None) -> tuple[str, float]:
        """Returns the token and its expiry in epoch seconds, as `oauth_cb` must."""
        with self._lock:
            if time.time() >= min(self._refresh_at, self._expires_at):
                self._refresh_token()
            return self._token, self._expires_at

    def _refresh_token(self) -> None:
        try:
            self._token, expiry_ms = self._signer.generate_auth_token(self._region)
            self._expires_at = expiry_ms / 1000
        except Exception as error:
            # The signer dereferences None when it finds no credentials. Other messages may quote a secret.
            cause = "no AWS credentials were found" if isinstance(error, AttributeError) else type(error).__name__
            message = (
                f"kafka: cannot sign in with {_MECHANISM}: {cause}. "
                "Give the process an IAM role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
            if time.time() >= self._expires_at:
                raise (OutageError if self._token else UsageError)(message) from None
            log.warning("%s The previous token is used until it expires.", message)
        self._refresh_at = time.time() + _TOKEN_REUSE_SECONDS


_get_provider = cache(TokenProvider)
_providers_lock = threading.Lock()


def translate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces the mechanism AWS_MSK_IAM, which librdkafka lacks. Other settings are returned unchanged."""
    if not any(settings.get(key) == _MECHANISM for key in _MECHANISM_KEYS):
        return settings
    region = _find_region(settings)
    with _providers_lock:
        provider = _get_provider(region)
    provider.get_token()  # A failure inside the callback would not reach the user with its cause.
    login = dict.fromkeys(_MECHANISM_KEYS, "OAUTHBEARER") | {"oauth_cb": provider.get_token}
    return {"security.protocol": "SASL_SSL"} | settings | login


def _find_region(settings: dict[str, Any]) -> str:
    brokers = str(settings.get("bootstrap.servers") or settings.get("metadata.broker.list"))
    if match := _REGION_IN_HOST.search(brokers):
        return match[1]
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return region
    raise UsageError(f"kafka: {_MECHANISM} needs the cluster's region, and {brokers!r} names none. Set AWS_REGION.")

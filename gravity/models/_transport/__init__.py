"""What every remote model shares: HTTP, server-sent events, retries, rate limits and error redaction."""

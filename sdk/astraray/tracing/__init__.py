"""W3C trace context, and the spans that a router sends to an OpenTelemetry endpoint."""

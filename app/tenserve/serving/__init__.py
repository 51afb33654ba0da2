"""The core of the service, which loads models and schedules requests. It knows no protocol."""

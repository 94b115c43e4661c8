"""The probe process, and the only code that calls NVML. Any call in here may hang."""

"""`rigserve validate`: measures any OpenAI endpoint and writes its report. It needs only the base install."""

"""Whisper's replies: their rules, their segments and words, and subtitles."""

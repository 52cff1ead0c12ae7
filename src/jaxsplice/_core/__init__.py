"""The vocabulary that ops share: functions of one item, batch levels and types."""

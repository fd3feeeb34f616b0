from ssmjax.diagnosis.doctor import doctor as doctor
